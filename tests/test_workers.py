"""Worker processes change no result, and nothing depends on them."""

import os
import subprocess
import sys
import warnings
from copy import copy
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib.font_manager import fontManager
from pandas.testing import assert_frame_equal

import tensornormal as tn
from tensornormal.linalg.workers import Task, start_workers
from tensornormal.report.images import ImageRenderer
from tensornormal.report.labels import set_axis_labels
from tensornormal.report.panel import Panel

DPI, TIMEOUT_SECONDS = 50, 120
PANELS = [Panel(name, partial(set_axis_labels, x=name, y="y")) for name in "abc"]


@pytest.fixture
def worker_results(monkeypatch):
    """Make each task wait for the worker. Return a list of whether the worker succeeded."""
    get_result, successes = Task.get_result, []

    def wait_for_result(task):
        if task.future:
            successes.append(task.future.exception(TIMEOUT_SECONDS) is None)
        return get_result(task)

    monkeypatch.setattr(Task, "get_result", wait_for_result)
    return successes


@pytest.fixture
def added_font(tmp_path, monkeypatch):
    """Select a font that only this process knows."""
    font = TTFont(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSerif.ttf"))
    for record in font["name"].names:
        if record.nameID in (1, 4, 16):  # the names of the family
            record.string = "Added"
    font.save(path := tmp_path / "added.ttf")
    monkeypatch.setattr(fontManager, "ttflist", copy(fontManager.ttflist))
    fontManager.addfont(path)
    with matplotlib.rc_context({"font.family": ["Added"]}):
        yield


@pytest.mark.usefixtures("added_font")
def test_a_worker_renders_each_distinct_panel_once_and_identically(worker_results):
    with start_workers(2):
        images = ImageRenderer().collect_images([*PANELS, PANELS[0]], DPI)
    assert images == {panel: panel.render_png(DPI) for panel in PANELS}
    assert worker_results == [True] * 3


def test_a_worker_gives_the_same_evidence_for_each_rank(worker_results):
    rng = np.random.default_rng(0)
    data = np.einsum("ir,jr,kr", *(rng.normal(size=(size, 2)) for size in (9, 8, 7)))
    data += rng.normal(0, 0.3, data.shape)
    data[rng.random(data.shape) < 0.05] = np.nan
    expected = tn.select_rank(data, [1, 2, 3])
    with start_workers(2):
        assert_frame_equal(tn.select_rank(data, [1, 2, 3]).table, expected.table, check_exact=True)
    assert worker_results == [True] * 3


def test_a_worker_gives_the_same_gains_of_folds(worker_results):
    data = np.random.default_rng(0).standard_normal((30, 4, 3)) ** 3
    options = {"sample_dim": 0, "covariance": "full", "nonseparable": "nugget"}
    expected = tn.select_model(data, **options).table
    with start_workers(2):
        assert_frame_equal(tn.select_model(data, **options).table, expected, check_exact=True)
    assert set(worker_results) == {True}


def test_a_task_runs_here_if_its_worker_warns_or_dies(worker_results):
    parent_id = os.getpid()
    with start_workers(2):
        assert Task(os.getpid).get_result() != parent_id
        with pytest.warns(UserWarning, match="message"):
            Task(partial(warnings.warn, "message")).get_result()
        assert Task(lambda: os.getpid() == parent_id or os._exit(1)).get_result()
        assert Task(os.getpid).get_result() == parent_id
    assert worker_results == [True, False, False, False]


def test_one_job_runs_a_task_here():
    with start_workers(1):
        task = Task(os.getpid)
    assert (task.future, task.get_result()) == (None, os.getpid())


def test_a_script_without_a_main_guard_runs_once_and_imports_no_local_file(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, numpy, tensornormal as tn\n"
        "print('started')\n"
        "fit = tn.fit(numpy.sin(numpy.arange(27)).reshape(9, 3) ** 3, 0)\n"
        "tn.diagnose(fit, n_simulations=19, n_jobs=2).to_html(sys.argv[1])\n"
    )
    (data_directory := tmp_path / "data").mkdir()
    for name in "joblib.py", "multiprocessing.py":
        (data_directory / name).write_text("raise SystemExit('imported')")
    command = [sys.executable, script, tmp_path / "report.html"]
    result = subprocess.run(
        command, cwd=data_directory, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "started\n", "")
