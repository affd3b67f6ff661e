"""Typed, versioned settings for ML compilers. No setting is silently ignored.

The names in `__init__.pyi` and in `compilespec.glow` are the public API. They are imported on first use, so
that `import compilespec` costs nothing.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
