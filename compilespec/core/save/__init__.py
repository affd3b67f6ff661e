"""Writes settings to a file: anew, as an edit of their own text, or at the current version."""
