"""Spares torch two pieces of repeated work, which are most of the time that a tiny model's export takes."""

import functools
import typing

import torch._export.utils
import torch._ops


def skip_repeated_work():
    # It looks up every composite operator, for each namespace, three times in an export.
    utils = torch._export.utils
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    # Each export evaluates thousands of annotations there, and only typing's Callable remembers them.
    torch._ops.Callable = typing.Callable
