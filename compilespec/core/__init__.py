"""Versioned settings for any tool. Knows nothing of compilers."""
