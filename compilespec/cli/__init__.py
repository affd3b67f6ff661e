"""The command line: thin commands, and all rendering."""
