"""Detect code that replaces a library's own, which a fast path would skip."""

import contextlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers

import hf_codenet

_LIBRARY_PATHS = (
    *(
        f"{Path(str(package.__file__)).parent}{os.sep}"
        for package in (accelerate, hf_codenet, torch, transformers)
    ),
    contextlib.__file__,
)


def find_overridden_methods(instance: object, base: type) -> set[str]:
    """Return the methods of `base` that a subclass, a mixin or an instance attribute replaces."""
    added_classes = (cls for cls in type(instance).__mro__ if cls not in base.__mro__)
    namespaces = (vars(instance), *map(vars, added_classes))
    return {name for namespace in namespaces for name in namespace.keys() & _list_method_names(base)}


def find_patched_methods(cls: type) -> set[str]:
    """Return the methods of `cls` itself that code from outside the libraries has replaced."""
    names = vars(cls).keys() & _list_method_names(cls)
    called_names = {name for name in names if name == "__call__" or not name.startswith("__")}
    return {name for name in called_names if not is_library_function(getattr(cls, name))}


def is_library_function(function: Any) -> bool:
    """`functools.wraps` copies a function's name and module, so only the code's file shows its origin."""
    *wrappers, innermost = _iter_wrapped_functions(function)
    # A wrapper can be a callable object, such as accelerate's cast to float32.
    return _has_library_code(innermost) and all(
        _has_library_code(wrapper if hasattr(wrapper, "__code__") else type(wrapper).__call__)
        for wrapper in wrappers
    )


def _has_library_code(function: Any) -> bool:
    return hasattr(function, "__code__") and function.__code__.co_filename.startswith(_LIBRARY_PATHS)


def _iter_wrapped_functions(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


@cache
def _list_method_names(cls: type) -> frozenset[str]:
    attributes = {name: getattr(cls, name, None) for name in dir(cls)}
    return frozenset(
        name for name, value in attributes.items() if callable(value) and not isinstance(value, type)
    )
