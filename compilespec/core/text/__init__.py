"""YAML and JSON text: reading it as plain data, finding a value's line, writing it and editing it."""
