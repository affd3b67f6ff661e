"""`torch.export` programs. `program` is the place to start, and the only module here that needs no torch."""
