"""How large a program's values get, and what rounding them would do. `survey` is the place to start."""
