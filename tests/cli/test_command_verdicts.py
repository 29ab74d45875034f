"""The command when the checks give no verdict, or the chosen rank is 0."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensornormal as tn
from tensornormal.cli import main
from tensornormal.estimation.optimizer import OptimizationResult, Status
from tensornormal.inference.bootstrap import BootstrapDesign


@pytest.fixture(autouse=True)
def noise_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("noise.npy", np.random.default_rng(0).normal(size=(12, 6, 5)))


def run_command(command_line):
    return CliRunner().invoke(main, command_line.split(), catch_exceptions=False)


def read_results():
    return json.loads(Path("out.json").read_text())


def test_strict_fails_when_too_many_refits_fail(monkeypatch):
    def fail_refit(design, data, start):
        return OptimizationResult(start, np.nan, 0, np.inf, Status.DEGENERATE)

    monkeypatch.setattr(BootstrapDesign, "refit", fail_refit)
    command_line = "report noise.npy --sample-dim 0 --simulations 19 --json out.json"
    result = run_command(f"{command_line} --strict")
    assert result.exit_code == 1
    assert "19 of 19 refits failed" in result.stderr
    assert read_results()["checks"]["p_value"] is None
    assert run_command(command_line).exit_code == 0


def test_strict_accepts_an_exact_fit():
    np.save("exact.npy", np.einsum("i,j,k", *(np.arange(1.0, size) for size in (7, 6, 5))))
    assert run_command("report exact.npy --mean cp:1 --json out.json --strict").exit_code == 0
    assert read_results()["checks"]["p_value"] is None


def test_pure_noise_is_reported_and_saved_with_rank_zero():
    options = "noise.npy --covariance identity"
    result = run_command(f"report {options} --simulations 19 --json out.json -o out.html")
    assert result.exit_code == 0
    assert read_results()["ranks"]["rank"] == 0
    assert "Rank 0 was chosen" in Path("out.html").read_text("utf-8")
    assert run_command(f"fit {options} -o model.tnfit").exit_code == 0
    assert not tn.load("model.tnfit").fitted.any()
