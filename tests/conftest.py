import os
from pathlib import Path

import pytest
import xarray as xr


@pytest.fixture
def real_data_directory():
    """The directory of public data sets that TENSORNORMAL_DATA names."""
    if not (directory := os.environ.get("TENSORNORMAL_DATA")):
        pytest.skip("TENSORNORMAL_DATA is not set")
    return Path(directory)


@pytest.fixture
def real_data(real_data_directory):
    """A function that loads a public data set by name."""
    return lambda name: xr.load_dataarray(real_data_directory / f"{name}.nc")


def pytest_generate_tests(metafunc):
    """Run each test that takes `device` once for each array library, which loads only then."""
    if "device" in metafunc.fixturenames:
        from devices import CONVERTERS, Device

        metafunc.parametrize("device", [*map(Device, CONVERTERS)], ids=list(CONVERTERS))
