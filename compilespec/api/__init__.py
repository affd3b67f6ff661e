"""The public functions that tie the layers together. Heavy layers are imported when they are used."""
