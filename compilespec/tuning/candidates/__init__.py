"""The specs that `bench` and `search` measure side by side, each in a process of its own."""
