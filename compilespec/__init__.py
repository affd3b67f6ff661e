"""Typed, versioned settings for ML compilers."""
