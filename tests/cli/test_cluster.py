"""A Dask cluster of two worker processes on this machine."""

import os

import dask.array as da
import dense
import joblib
import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.cli import main
from tensornormal.data import chunked

CLUSTER_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, **CLUSTER_OPTIONS) as local_cluster:
        yield local_cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected_client:
        connected_client.wait_for_workers(2)
        yield connected_client


@pytest.mark.parametrize("covariance", ["auto", ["ar1", "shrunk", "diagonal"]])
def test_the_fit_matches_the_one_in_memory(client, covariance):
    x = dense.draw_data(200, (8, 6, 5))
    chunked_data = da.from_array(x, (20, 8, 6, 5))
    with get_task_stream(client) as tasks:
        distributed_fit = tn.fit(chunked_data, 0, covariance=covariance)
    local_fit = tn.fit(x, 0, covariance=covariance)
    assert len({task["worker"] for task in tasks.data}) == 2
    assert distributed_fit.log_likelihood == pytest.approx(
        local_fit.log_likelihood, abs=1e-8 * x.size
    )
    assert_allclose(distributed_fit.score(chunked_data), local_fit.score(x), rtol=1e-4)


def test_the_fit_survives_the_loss_of_a_worker(client, tmp_path):
    x, initial_pids = dense.draw_data(200, (8, 6, 5)), set(client.run(os.getpid).values())

    def read_chunk(block, block_id=None):
        """Kill the worker once, in the third pass over one chunk."""
        if block_id[0] == 5:
            with (tmp_path / "reads").open("a") as read_log:
                read_log.write(".")
            if (tmp_path / "reads").read_text() == "...":
                os._exit(1)
        return block

    fit = tn.fit(da.from_array(x, (20, 8, 6, 5)).map_blocks(read_chunk, meta=x[:0]), 0)
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(x), abs=1e-8 * x.size
    )
    client.wait_for_workers(2)
    assert set(client.run(os.getpid).values()) != initial_pids


def test_simulations_run_on_the_cluster_with_the_same_results(client):
    fit = tn.fit(dense.draw_labeled_data(60), "trial")
    nested_fit = tn.fit(dense.draw_labeled_data(60), "trial", covariance="ar1")

    def compute_tables():
        checks = tn.diagnose(fit, statistics={"largest": lambda whitened: float(whitened.max())})
        return checks.table, fit.confidence_intervals(), tn.compare({0: nested_fit, 1: fit})

    with joblib.parallel_config("dask"), get_task_stream(client) as tasks:
        cluster_result = compute_tables()
    assert len(tasks.data) >= 3
    assert all(
        table.equals(expected)
        for table, expected in zip(cluster_result, compute_tables(), strict=True)
    )


def test_the_command_takes_a_scheduler(cluster, client, tmp_path):
    np.save(path := tmp_path / "x.npy", dense.draw_data(60, (4, 5)))
    arguments = ["report", str(path), "--sample-dim", "0"]
    with get_task_stream(client) as tasks:
        cluster_result = CliRunner().invoke(
            main, [*arguments, "--scheduler", cluster.scheduler_address]
        )
    assert tasks.data
    assert cluster_result.output == CliRunner().invoke(main, arguments).output


def test_workers_find_a_store_that_has_a_relative_path(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chunked, "CHUNK_CELLS", 400)
    zarr.save_array("x.zarr", x := dense.draw_data(60, (4, 5)))
    arguments = ["fit", "x.zarr", "--sample-dim", "0", "-o", "fit.tnfit"]
    CliRunner().invoke(main, [*arguments, "--scheduler", cluster.scheduler_address])
    assert tn.load("fit.tnfit").log_likelihood == pytest.approx(dense.maximize_with_full_factors(x))


def test_a_scheduler_with_no_workers_is_rejected(tmp_path):
    with LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as empty_cluster:
        arguments = [
            "report",
            str(tmp_path / "x.npy"),
            "--scheduler",
            empty_cluster.scheduler_address,
        ]
        assert "has no workers" in CliRunner().invoke(main, arguments).output
