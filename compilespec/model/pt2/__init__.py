"""The torch.export archive format. Only `model.reader` looks in here."""
