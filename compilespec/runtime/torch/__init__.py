"""What the `eager` and `inductor` adapters, and a build that needs torch, use of it."""
