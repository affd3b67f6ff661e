"""`CompileSpec`: its sections, its rules, and its conversion from and to Glow."""
