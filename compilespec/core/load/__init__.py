"""From layers of plain data to a checked settings object. `layers` is the place to start."""
