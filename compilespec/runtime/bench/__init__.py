"""`bench` and `search`: specs measured side by side, each in a process of its own."""
