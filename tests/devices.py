"""The array libraries that the `device` fixture covers.

The strict library's "device1" rejects implicit conversion to NumPy, like an array on a GPU.
"""

from importlib import import_module
from importlib.util import find_spec

import array_api_strict as strict
import numpy as np
import torch

import tensornormal as tn

CONVERTERS = {
    "strict": lambda x: strict.asarray(np.array(x), device=strict.Device("device1")),
    "torch": lambda x: torch.tensor(np.array(x)),
}
if torch.cuda.is_available():
    CONVERTERS["cuda"] = lambda x: torch.tensor(np.array(x), device="cuda")
    if find_spec("cupy"):
        CONVERTERS["cupy"] = import_module("cupy").array


class Device:
    def __init__(self, name):
        self.to_device = CONVERTERS[name]

    def to_numpy(self, result):
        """Assert that `result` is on the device, and return it as a NumPy array."""
        assert type(result) is type(self.to_device(0.0))
        assert result.device == self.to_device(0.0).device
        return np.from_dlpack(result, device="cpu")

    def create_distribution(self, parameters):
        return tn.TensorNormal(
            self.to_device(parameters.mean),
            [*map(self.to_device, parameters.covariances)],
            parameters.scale,
        )
