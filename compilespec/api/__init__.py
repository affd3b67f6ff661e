"""The public functions that tie the layers together. Heavy layers are imported when they are used."""

from compilespec.api.running import bench, bisect, build, dump, launch, search, tune
from compilespec.api.settings import add_arguments, compat, load, save, to_glow, upgrade
from compilespec.api.validating import validate

# fmt: off
__all__ = [
    "add_arguments", "bench", "bisect", "build", "compat", "dump", "launch", "load", "save", "search",
    "to_glow", "tune", "upgrade", "validate",
]
# fmt: on
