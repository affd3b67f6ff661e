"""From a checked spec to a running model. docs/architecture.md draws the pipeline."""
