"""From a layer as it was written to one of the current version, with the settings' own keys."""
