"""Compiles a module inside its user's program: each graph that Dynamo captures of it is launched."""
