"""Fit and check a model of antibody responses to COVID-19, and find a better one.

The data is that of Tan et al. (2021) and Zohar et al. (2020), as distributed with TensorLy: 438
serum samples, each measured for 6 antigens and 11 receptors.
"""

import xarray as xr
from tensorly.datasets import load_covid19_serology

import tensornormal as tn

dataset = load_covid19_serology()
status, antigens, receptors = dataset.ticks
data = xr.DataArray(
    dataset.tensor,
    dims=("sample", "antigen", "receptor"),
    coords={"status": ("sample", status), "antigen": antigens, "receptor": receptors},
)

fit = tn.fit(data, sample_dim="sample")
print(fit, end="\n\n")

print("The covariance between antigens:\n")
print(fit.distribution.covariances["antigen"].to_pandas().round(2), end="\n\n")

print(tn.diagnose(fit), end="\n\n")

print("A better model, chosen on every second sample:\n")
training, held_out = data[::2], data[1::2]
selection = tn.select_model(training, sample_dim="sample")
print(selection, end="\n\n")

gains = selection.best.score(held_out) - tn.fit(training, sample_dim="sample").score(held_out)
print(f"On the other samples it gains {float(gains.sum()) / held_out.size:.3f} nats per cell.")
