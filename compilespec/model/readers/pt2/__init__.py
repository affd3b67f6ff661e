"""The torch.export archive format. What it knows leaves here only as a `Model`."""
