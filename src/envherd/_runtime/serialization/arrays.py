"""Turns torch's and JAX's arrays into NumPy's. It imports neither: whoever holds such an array has done that."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_on_device(value: Any) -> bool:
    """Whether it is a torch tensor that is not on the CPU."""
    return is_instance(value, "torch", "Tensor") and value.device.type != "cpu"


def as_numpy(value: Any) -> Any:
    """A tensor or a JAX array as a NumPy array, which may share its memory. Any other value is returned as it is.

    Floats that NumPy lacks, such as bfloat16, become float32, which holds each of their values exactly.
    """
    if type(value) is not np.ndarray:
        if is_instance(value, "torch", "Tensor"):
            torch = sys.modules["torch"]
            if value.is_floating_point() and value.dtype not in (torch.float32, torch.float64, torch.float16):
                value = value.float()
            return value.numpy(force=True)
        if not is_instance(value, "jax", "Array"):
            return value
        value = np.asarray(value)
    # JAX lends NumPy its small types through the package ml_dtypes.
    if value.dtype.isbuiltin == 2 and value.dtype.type.__module__ == "ml_dtypes":
        return value.astype(np.int8 if np.can_cast(value.dtype, np.int8) else np.float32)
    return value


def view_of_tensor(value: Any) -> Any:
    """The NumPy array of a tensor that `torch.from_numpy` would give back just as it is. None for any other value."""
    if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return None
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # it has a gradient, another device, or a dtype or layout that NumPy lacks
        return None


def with_numpy(value: Any) -> Any:
    """`as_numpy` for each array in some nested dicts, lists and tuples. Parts that hold none are not copied."""
    if isinstance(value, dict):
        parts = list(value.values())
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        return as_numpy(value)
    converted = [part if type(part) in (int, float) else with_numpy(part) for part in parts]
    if all(new is old for new, old in zip(converted, parts, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, converted, strict=True))
    if isinstance(value, list):
        return converted
    return getattr(value, "_make", tuple)(converted)  # a named tuple keeps its class
