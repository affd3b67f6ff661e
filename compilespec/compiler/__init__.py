"""From a spec and a model to a build or a dump: check, cut, quantise, fall back, write."""
