"""Identify the library of an array, and convert between libraries and devices.

Data may be a NumPy array, a device array (PyTorch or CuPy) or a chunked array (Dask). Small
parameters are NumPy arrays that are copied to the data's device, and sums over the data are copied
back. The matrices of dense factors, and the means of simulated batches, can stay on the device.
"""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

# NumPy's stubs cannot distinguish arrays from scalars after a reduction, so this only documents.
type Array = Any

DEVICE_LIBRARIES = {"torch", "cupy", "array_api_strict"}


def is_instance(value: object, module: str, name: str) -> bool:
    """Return whether `value` is an instance of `module.name`, without importing `module`."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


@cache
def _is_device_type(array_type: type) -> bool:
    libraries = {base.__module__.partition(".")[0] for base in array_type.__mro__}
    return hasattr(array_type, "__dlpack__") and bool(libraries & DEVICE_LIBRARIES)


def is_on_device(x: Any) -> bool:
    return type(x) is not np.ndarray and _is_device_type(x.__class__)


def is_chunked(x: object) -> bool:
    return type(x) is not np.ndarray and is_instance(x, "dask.array", "Array")


def requires_gradient(x: object) -> bool:
    """Return whether PyTorch records operations on `x` for automatic differentiation."""
    return getattr(x, "requires_grad", False)


def detach(x: Array) -> Array:
    return x.detach() if requires_gradient(x) else x


def get_namespace(x: Array) -> Any:
    """Return the Array API namespace of `x`."""
    if isinstance(x, np.ndarray | np.generic):
        return np
    from array_api_compat import array_namespace

    return array_namespace(x)


def to_numpy(x: Array) -> Array:
    """Return `x` as a NumPy array if it is a device or chunked array, and otherwise unchanged."""
    if type(x) is np.ndarray:
        return x
    if is_instance(x, "torch", "Tensor"):
        # NumPy has no bfloat16, and DLPack ignores the flag for a lazy negation.
        x = (x.float() if str(x.dtype) == "torch.bfloat16" else x).detach().resolve_neg()
    if is_on_device(x):
        return np.from_dlpack(x, device="cpu")
    return x.compute() if is_chunked(x) else x


def move_to_device(values: Array, x: Array, dtype: Any = None) -> Array:
    """Return `values` on the device of `x`, or unchanged if `x` is not a device array."""
    if not is_on_device(x):
        return values
    xp = get_namespace(x)
    if is_on_device(values) and get_namespace(values) is xp and values.device == x.device:
        return values if dtype is None else xp.astype(values, dtype, copy=False)
    if requires_gradient(values) and get_namespace(values) is xp:
        return values.to(x.device, dtype)
    # Copy, because PyTorch accepts neither read-only arrays nor negative strides.
    return xp.asarray(np.array(to_numpy(values)), dtype=dtype, device=x.device)


def draw_standard_normal(
    shape: tuple[int, ...], rng: np.random.Generator, device_array: Array = None
) -> Array:
    """Draw in float32 on the host, or in float64 on the device of `device_array`.

    The Array API has no generator, so `rng` seeds that of PyTorch or CuPy.
    """
    if is_instance(device_array, "torch", "Tensor"):
        torch, device = sys.modules["torch"], device_array.device
        generator = torch.Generator(device).manual_seed(int(rng.integers(1 << 63)))
        return torch.randn(shape, generator=generator, dtype=torch.float64, device=device)
    if is_instance(device_array, "cupy", "ndarray"):
        with device_array.device:
            generator = sys.modules["cupy"].random.default_rng(int(rng.integers(1 << 63)))
            return generator.standard_normal(shape)
    noise = rng.standard_normal(shape, np.float32)
    if not is_on_device(device_array):
        return noise
    return move_to_device(noise.astype(np.float64), device_array)


def permute_axes(x: Array, axes: Sequence[int]) -> Array:
    return (
        x.transpose(axes)
        if type(x) is np.ndarray
        else get_namespace(x).permute_dims(x, tuple(axes))
    )


def cast_like(values: Array, x: Array) -> Array:
    """Return `values` with the dtype and device of `x`."""
    if isinstance(x, np.ndarray):
        return to_numpy(values).astype(x.dtype, copy=False)
    return move_to_device(values, x, x.dtype)


def reshape_array(x: Array, *shape: int) -> Array:
    # NumPy's method is several times faster than its function, which matters for small inputs.
    return x.reshape(shape) if type(x) is np.ndarray else get_namespace(x).reshape(x, shape)


def as_contiguous(x: Array, dtype: str) -> Array:
    """Return `x` as a C-contiguous array of `dtype`, copying only if necessary."""
    if isinstance(x, np.ndarray):
        return x.astype(dtype, order="C", copy=False)
    xp = get_namespace(x)
    return reshape_array(reshape_array(xp.astype(x, getattr(xp, dtype), copy=False), -1), *x.shape)


def convert_to_float64(x: Array) -> Array:
    xp = get_namespace(x)
    return xp.astype(x, xp.float64, copy=False)


def subtract_float64(x: Array, values: Array) -> Array:
    """Return `x - values` as a new float64 array."""
    if isinstance(x, np.ndarray):
        return np.subtract(x, values, dtype=np.float64, order="C")
    x = convert_to_float64(x)
    return x - cast_like(values, x)
