"""Find the axis of the samples of a low-rank fit, from the user's `mode` argument."""

import re
from typing import Any

from ..data.frame import Frame
from ..data.stack import Stack
from ..errors import InputError
from ..messages import format_option

# The slices of a mode of this name are taken to be independent samples.
DEFAULT_SAMPLE_DIM = "sample"
# Other names for the mode of the samples, and names of modes along which each sample is measured.
SAMPLE_NAME = re.compile("sample|subject|patient|specimen|mixture", re.I)
MEASURED_AXIS_NAME = re.compile("emission|excitation|wave(length|number)|freq|time", re.I)


def find_sample_axis(data: Stack, is_shared: bool, key: Any = None) -> int:
    """Return the axis of `data.values` that `key` names; 0 is that of the observations.

    Args:
        is_shared: Whether the mean is the same for all observations.
    """
    modes = data.modes
    if key is None:
        if not is_shared:
            return 0
        key = _find_default_mode(modes)
    observation_names = ("observation", *data.samples.dims) if data.sample_axes else ()
    if isinstance(key, str) and key in observation_names and key not in modes.dims:
        return 0
    axis = modes.find_axis(key) + 1
    if not is_shared:
        raise InputError(
            f"The samples of this fit are its observations, not {modes.names.format_mode(axis - 1)}"
            ". Leave mode out, or fit without " + format_option("sample_dim") + "."
        )
    return axis


def _find_default_mode(modes: Frame) -> int:
    """Return the first mode whose name suggests samples, or else does not suggest a measurement."""

    def compute_priority(mode: int) -> tuple[bool, bool, bool]:
        name = str(modes.dims[mode])
        is_measured = bool(MEASURED_AXIS_NAME.search(name))
        return name == DEFAULT_SAMPLE_DIM, not is_measured, bool(SAMPLE_NAME.search(name))

    return max(range(len(modes.dims)), key=compute_priority, default=0)


def split_frame(data: Stack, axis: int) -> tuple[Frame, Frame]:
    """Return the frame of the samples along `axis`, and that of the other modes."""
    if not axis:
        return data.samples, data.modes
    others = [mode for mode in range(len(data.mode_axes)) if mode != axis - 1]
    return data.modes.select_axes([axis - 1]), data.modes.select_axes(others)
