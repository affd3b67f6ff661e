"""What a server needs, and no more: backends, dispatcher, runner, report, builds and the cache."""
