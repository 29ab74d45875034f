"""The real data sets that have replicates, as the studies use them."""

import numpy as np

from .harness import load_real_data

# The studies fit to this tolerance, which is far below the sampling error.
TOLERANCE = 1e-5
# Trial 0 is a duplicate, and trials 10 to 12 have a constant channel.
FAULTY_EEG_TRIALS = [0, 10, 11, 12]


def load_replicated_sets():
    """Return arrays by name, with observations on axis 0; none without TENSORNORMAL_DATA."""
    if (serology := load_real_data("covid_serology")) is None:
        print("\nTENSORNORMAL_DATA is not set, so the real data sets are omitted.")
        return {}
    arrays = {
        # The file is sorted by patient status.
        "covid_serology": serology.values[np.random.default_rng(0).permutation(len(serology))],
        "sugar": load_real_data("sugar").dropna("emission"),
        "sonnblick": load_real_data("sonnblick").drop_sel(variable="SP").dropna("year"),
        "irish_wind": np.sqrt(load_real_data("irish_wind").values[: 939 * 7]).reshape(939, 7, 12),
        "eeg": load_real_data("eeg").drop_isel(trial=FAULTY_EEG_TRIALS),
        "beijing_air": np.log(load_real_data("beijing_air")),
    }
    return {name: np.asarray(array, dtype=float) for name, array in arrays.items()}
