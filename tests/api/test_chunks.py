"""Dask arrays and files that are read in chunks, against the same data in memory."""

import shutil

import dask
import dask.array as da
import dense
import numpy as np
import pytest
import xarray as xr
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.cli import main
from tensornormal.data import chunked as chunked_module
from tensornormal.diagnostics import context

STRUCTURES = ["auto", "full", "shrunk", "diagonal", "ar1", "exchangeable", "identity"]


@pytest.fixture
def small_limits(monkeypatch):
    """Lower the limits, so that a few thousand cells are streamed and not loaded."""
    monkeypatch.setattr(chunked_module, "CHUNK_CELLS", 400)
    monkeypatch.setattr(chunked_module, "MAX_LOADED_CELLS", 1500)


def split_into_chunks(x, row_count=7):
    return da.from_array(x, (row_count, *x.shape[1:]))


def assert_same_fit(streamed, in_memory):
    assert streamed.converged
    assert streamed.log_likelihood == pytest.approx(
        in_memory.log_likelihood, abs=1e-8 * in_memory.record.cell_count
    )
    assert (streamed.notes, streamed.n_parameters) == (in_memory.notes, in_memory.n_parameters)
    for actual, expected in zip(
        *(fit.distribution.covariances for fit in (streamed, in_memory)), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("mean", ["free", "zero", "constant", tn.Additive(), np.ones((5, 4, 3))])
@pytest.mark.parametrize("covariance", [*STRUCTURES, ["ar1", dense.build_ar1(4, 0.5), "full"]])
def test_every_structure_matches_the_fit_in_memory(mean, covariance):
    x = dense.draw_data(40, (5, 4, 3))
    streamed, in_memory = (tn.fit(data, 0, mean, covariance) for data in (split_into_chunks(x), x))
    assert_same_fit(streamed, in_memory)
    assert_allclose(streamed.score(split_into_chunks(x)), in_memory.score(x), rtol=1e-4)


@pytest.mark.parametrize("shape", [(3000, 4, 3), (12, 20, 15, 14), (4, 9, 8, 7)])
def test_large_fits_reach_the_flip_flop_maximum(shape):
    x = dense.draw_data(shape[0], shape[1:]).astype(np.float32)
    fit = tn.fit(split_into_chunks(x, shape[0] // 4), 0, covariance="full")
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(x), abs=1e-8 * x.size
    )


@pytest.mark.parametrize("chunks", [(2, 9, 3), (5, 1, 4), (5, (0, 13, 0, 27), 4), (5, 40, 4)])
def test_any_layout_of_chunks_gives_the_same_fit(chunks):
    x = dense.draw_data(40, (5, 4)).transpose(1, 0, 2)
    streamed, in_memory = tn.fit(da.from_array(x, chunks), 1), tn.fit(x, 1)
    assert_same_fit(streamed, in_memory)
    assert isinstance(streamed.residuals, da.Array)
    assert_allclose(streamed.residuals, in_memory.residuals, atol=1e-12)
    assert_allclose(streamed.fitted, in_memory.fitted, atol=1e-12)
    assert_allclose(
        streamed.mean_model.standard_errors, in_memory.mean_model.standard_errors, rtol=1e-3
    )


def test_a_long_mode_gets_its_structure_by_bic():
    noise = np.random.default_rng(0).standard_normal((12, 2102, 2))
    x = noise[:, 2:] + 0.7 * noise[:, 1:-1] + 0.4 * noise[:, :-2]
    streamed = tn.fit(split_into_chunks(x, 5), 0)
    assert_same_fit(streamed, tn.fit(x, 0))
    assert "ar1" in streamed.notes[0]


@pytest.mark.usefixtures("small_limits")
def test_null_directions_constant_slices_and_constant_cells():
    x = dense.draw_data(60, (6, 5, 2))
    x[:, 0, 0, 0] = 3
    x[:, 5] = x[:, 3] + x[:, 4]
    x[:, :, 2] = 0
    x = x.astype(np.float32)
    streamed, in_memory = tn.fit(split_into_chunks(x), 0), tn.fit(x, 0)
    assert_same_fit(streamed, in_memory)
    assert len(streamed.notes) == 3
    x[33, 5, 0, 0] += 1
    with pytest.warns(tn.SupportWarning):
        scores = streamed.score(split_into_chunks(x))
    assert np.flatnonzero(np.isinf(scores)).tolist() == [33]


@pytest.mark.parametrize("factor", [0, 1e-9])
def test_a_first_chunk_with_a_much_smaller_scale(factor):
    x = dense.draw_data(600, (8, 9))
    x[:20, 1] *= factor
    assert_same_fit(tn.fit(split_into_chunks(x, 200), 0, "zero"), tn.fit(x, 0, "zero"))


@pytest.mark.parametrize(("level", "mean"), [(1e4, "zero"), (np.arange(600) * 20, "free")])
def test_one_component_that_is_much_larger_than_the_noise(level, mean):
    x = np.random.default_rng(0).normal(size=(600, 8, 9)) + np.reshape(level, (-1, 1, 1))
    in_memory = tn.fit(x, 0, mean)
    assert_same_fit(tn.fit(split_into_chunks(x, 200), 0, mean), in_memory)
    nearly_normal = tn.fit(x, 0, mean, family="t", df=1e6)
    assert nearly_normal.log_likelihood == pytest.approx(in_memory.log_likelihood, abs=1)


@pytest.mark.parametrize("code_index", [np.s_[50], np.s_[50, 1, 2]])
def test_a_missing_value_code_is_detected_across_all_chunks(code_index):
    x = dense.draw_data(60, (4, 5))
    x[code_index] = -999
    with pytest.raises(tn.InputError, match="missing=-999"):
        tn.fit(split_into_chunks(x, 1), 0)


@pytest.mark.usefixtures("small_limits")
def test_a_store_that_changes_after_the_fit_is_not_saved_with_it(tmp_path):
    store = zarr.create_array(tmp_path / "x.zarr", data=dense.draw_data(50, (4, 5)))
    fit = tn.fit(store, 0)
    fit.save(tmp_path / "fit.tnfit")
    shutil.rmtree(tmp_path / "x.zarr")
    with pytest.raises(tn.InputError, match="has changed"):
        fit.save(tmp_path / "fit.tnfit")


@pytest.mark.usefixtures("small_limits")
def test_a_damaged_chunk_is_named(tmp_path):
    store = zarr.create_array(
        tmp_path / "x.zarr", data=dense.draw_data(100, (4, 5)), chunks=(20, 4, 5)
    )
    (tmp_path / "x.zarr/c/3/0/0").write_text("damaged")
    with pytest.raises(tn.InputError, match=r"Cannot read the cells \[60:80"):
        tn.fit(store, 0)


@pytest.mark.usefixtures("small_limits")
def test_a_known_mean_for_each_observation(tmp_path):
    x, known_mean = dense.draw_data(100, (4, 5)), np.random.default_rng(1).random((100, 4, 5))
    streamed, in_memory = (tn.fit(data, 0, known_mean) for data in (split_into_chunks(x), x))
    assert_same_fit(streamed, in_memory)
    x[70, 1, 1] = np.nan
    assert_allclose(
        in_memory.score(split_into_chunks(x), known_mean), in_memory.score(x, known_mean)
    )
    with pytest.raises(tn.InputError, match="The mean cannot be streamed"):
        tn.fit(
            split_into_chunks(known_mean),
            0,
            zarr.create_array(tmp_path / "mean.zarr", data=known_mean),
        )


@pytest.mark.usefixtures("small_limits")
def test_new_data_is_checked_against_a_large_fit(monkeypatch):
    monkeypatch.setattr(context, "MAX_TRAINING_CELLS", 1000)
    x = dense.draw_data(1012, (4, 5))
    fit = tn.fit(split_into_chunks(x[12:], 70), 0)
    checks = tn.diagnose(fit, x[:12], 99)
    assert "refit 120 observations" in " ".join(checks.notes)
    assert checks.p_value > 0.05 >= tn.diagnose(fit, x[:12] + 5, 99).p_value


@pytest.mark.usefixtures("small_limits")
def test_densities_stream_with_missing_cells_masks_and_leading_axes():
    parameters = dense.draw_parameters((4, 5))
    x, distribution = dense.draw_observations(parameters, 120), tn.TensorNormal(*parameters)
    assert_allclose(
        distribution.logpdf(split_into_chunks(x)), dense.compute_log_densities(parameters, x)
    )
    assert_allclose(
        distribution.mahalanobis_squared(split_into_chunks(x)),
        dense.compute_squared_norms(parameters, x),
    )
    assert_allclose(
        distribution.logpdf(split_into_chunks(x)[5]), dense.compute_log_densities(parameters, x)[5]
    )
    masked = np.ma.masked_greater(x, 5).reshape(40, 3, 4, 5)
    assert masked.mask.any()
    assert_allclose(distribution.logpdf(split_into_chunks(masked)), distribution.logpdf(masked))
    single_batch = x.reshape(1, 120, 4, 5)
    assert_allclose(
        distribution.logpdf(da.from_array(single_batch, (1, 10, 4, 5))),
        distribution.logpdf(single_batch),
    )


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("source", ["dask", "zarr", "lazy zarr", "netcdf"])
def test_labeled_data_in_files_is_never_loaded(source, tmp_path):
    x = dense.draw_labeled_data(100).transpose("channel", "trial", "time").rename("x")
    x["channel"] = x.channel.astype(object)
    if source == "netcdf":
        x.to_netcdf(tmp_path / "x.nc")
        lazy_data = xr.open_dataarray(tmp_path / "x.nc")
    else:
        x.chunk(trial=8).to_zarr(tmp_path / "x.zarr", consolidated=False)
        chunks = None if source == "lazy zarr" else {}
        store = xr.open_zarr(tmp_path / "x.zarr", chunks=chunks, consolidated=False).x
        lazy_data = x.chunk(trial=9) if source == "dask" else store
    streamed, in_memory = tn.fit(lazy_data, "trial"), tn.fit(x, "trial")
    assert_same_fit(streamed, in_memory)
    shuffled = lazy_data.isel(channel=[2, 0, 3, 1]).transpose("time", "channel", "trial")
    xr.testing.assert_allclose(streamed.score(shuffled), in_memory.score(x), rtol=1e-4)
    xr.testing.assert_allclose(streamed.residuals.compute(), in_memory.residuals)
    assert not lazy_data.variable._in_memory


@pytest.mark.usefixtures("small_limits")
def test_an_unlabeled_zarr_array_of_integers(tmp_path):
    x = (20 * dense.draw_data(100, (4, 5))).astype(np.int16)
    store = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(6, 2, 5))
    assert_same_fit(tn.fit(store, 0), tn.fit(x, 0))


def test_a_fit_reads_the_chunks_in_at_most_eight_passes():
    x, read_sizes = dense.draw_data(2000, (8, 7, 6)), []

    def record_read(block):
        read_sizes.append(len(block))
        return block

    tn.fit(split_into_chunks(x, 100).map_blocks(record_read, meta=x[:0]), 0)
    assert max(read_sizes) == 100
    assert len(read_sizes) <= 8 * 20


@pytest.mark.parametrize(
    ("bad_value", "message"), [(np.inf, r"inf at \[1, 47, 2\]"), (-999, "missing=")]
)
def test_bad_cells_are_named_in_the_whole_array(bad_value, message):
    x = dense.draw_data(60, (3, 4)).transpose(1, 0, 2)
    x[1, 47, 2] = bad_value
    with pytest.raises(tn.InputError, match=message):
        tn.fit(da.from_array(x, (3, 25, 4)), 1)


def test_unusable_chunks_are_rejected():
    x = split_into_chunks(dense.draw_data(30, (3, 4)))
    with pytest.raises(tn.InputError, match="unknown size"):
        tn.fit(x[x[:, 0, 0] > 0], 0)
    with pytest.raises(tn.InputError, match="real numbers"):
        tn.fit(x * 1j, 0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mean": tn.CP(2)}, "this mean"),
        ({"family": "t"}, "t family"),
        ({"sample_dim": None, "mean": "zero"}, "One tensor"),
    ],
)
def test_a_model_that_cannot_be_streamed_is_rejected_before_loading(options, reason):
    large_array = da.ones((10_000, 1000, 1000), chunks=(10, 1000, 1000))
    with pytest.raises(tn.InputError, match=rf"{reason} cannot be streamed.*80\.0 GB"):
        tn.fit(large_array, **{"sample_dim": 0} | options)


def test_chunks_that_span_all_observations_are_rejected():
    with pytest.raises(tn.InputError, match=r"80\.0 GB.*smaller chunks"):
        tn.fit(da.ones((10_000, 1000, 1000), chunks=(10_000, 100, 100)), 0)


@pytest.mark.usefixtures("small_limits")
def test_a_large_fit_is_saved_without_its_data_and_not_checked(tmp_path):
    x = dense.draw_data(100, (4, 5))
    fit = tn.fit(split_into_chunks(x), 0)
    for operation in (tn.diagnose, tn.Fit.impute, lambda fit: fit.save(tmp_path / "fit.tnfit")):
        with pytest.raises(tn.InputError, match="cannot be streamed"):
            operation(fit)
    fit.save(tmp_path / "fit.tnfit", data=False)
    assert_allclose(tn.load(tmp_path / "fit.tnfit").score(x), fit.score(x))
    x[70, 1, 1] = np.nan
    with pytest.raises(tn.InputError, match="missing cells cannot be streamed"):
        tn.fit(split_into_chunks(x), 0)


def test_small_chunked_data_supports_checks_low_rank_means_and_missing_cells():
    x = dense.draw_data(30, (4, 5))
    assert tn.diagnose(tn.fit(split_into_chunks(x), 0), n_simulations=19).p_value > 0
    x[3, 1, 1] = -999
    streamed, in_memory = (
        tn.fit(data, 0, tn.CP(1), missing=-999) for data in (split_into_chunks(x), x)
    )
    assert_allclose(streamed.impute().mean, in_memory.impute().mean)
    assert_same_fit(*(tn.fit(data, 0, missing=-999) for data in (split_into_chunks(x), x)))


def test_the_active_scheduler_is_used():
    calls = []

    def record_schedule(graph, keys, **options):
        calls.append(keys)
        return dask.get(graph, keys)

    with dask.config.set(scheduler=record_schedule):
        tn.fit(split_into_chunks(dense.draw_data(30, (3, 4))), 0)
    assert len(calls) > 3


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("name", ["x.nc", "classic.nc", "x.npy", "x.zarr"])
def test_the_command_streams_a_large_file(name, tmp_path):
    x, path, model_path = dense.draw_data(100, (4, 5)), tmp_path / name, tmp_path / "fit.tnfit"
    if name.endswith(".nc"):
        xr.DataArray(x).to_netcdf(path, engine="scipy" if name == "classic.nc" else "netcdf4")
    else:
        (np.save if name == "x.npy" else zarr.save_array)(path, x)

    def run_command(*arguments):
        return CliRunner().invoke(main, [*map(str, arguments)])

    assert "without a copy" in run_command("fit", path, "--sample-dim", 0, "-o", model_path).output
    assert tn.load(model_path).log_likelihood == pytest.approx(dense.maximize_with_full_factors(x))
    for arguments in (["report", path, "--sample-dim", 0], ["check", model_path, path]):
        result = run_command(*arguments, "--simulations", 19)
        assert (result.exit_code, "first 20 of 100" in result.output) == (0, True)
    arguments = "fit", path, "--sample-dim", 0, "--mean", "cp:1", "-o", model_path
    assert "pass --in-memory" in run_command(*arguments).output
    assert "with a copy" in run_command(*arguments, "--in-memory").output
