"""A traced model as plain data: reading it, checking a spec against it, and planning its groups."""
