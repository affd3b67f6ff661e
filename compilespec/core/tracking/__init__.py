"""Notes which settings a program reads, to report those that it forgot."""
