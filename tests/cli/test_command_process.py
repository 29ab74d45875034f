"""The command as a process: failing standard streams, and signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import dense
import pytest

import tensornormal as tn

FIT_COMMAND = "fit data.nc --sample-dim trial -o model.tnfit"
REPORT_COMMAND = "report data.nc --sample-dim trial --simulations 19 --json"
REJECTED_REPORT_COMMAND = f"{REPORT_COMMAND} out.json --covariance identity --strict"
NO_SPACE_MESSAGE = "Error: Cannot write standard output: No space left on device.\n"
requires_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")


@pytest.fixture(autouse=True)
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense.draw_labeled_data().rename(time="λ").to_netcdf("data.nc")
    return tmp_path


def run_command(command_line, setup="", stdout=subprocess.PIPE, **environment):
    """Run the Python code `setup`, then `command_line`, which may contain shell redirections."""
    program = f"from tensornormal.cli import main\n{setup}\nmain()"
    return subprocess.run(
        ["sh", "-c", f'exec "$0" -c "$1" {command_line}', sys.executable, program],
        stdout=stdout,
        stderr=subprocess.PIPE,
        encoding="latin-1",
        env=os.environ | {"PYTHONUNBUFFERED": ""} | environment,
        timeout=120,
    )


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_label_that_stdout_cannot_encode_is_escaped(encoding):
    result = run_command(FIT_COMMAND, PYTHONIOENCODING=encoding)
    assert (result.returncode, result.stderr) == (0, "")
    assert r"\u03bb" in result.stdout
    assert tn.load("model.tnfit").converged


@requires_full_device
@pytest.mark.parametrize(
    ("redirection", "exit_code", "message"),
    [(">&- 2>&-", 0, ""), (">/dev/full", 1, NO_SPACE_MESSAGE), (">/dev/full 2>&1", 1, "")],
)
def test_fit_is_saved_when_stdout_is_closed_or_full(redirection, exit_code, message):
    result = run_command(f"{FIT_COMMAND} {redirection}")
    assert (result.returncode, result.stderr) == (exit_code, message)
    assert tn.load("model.tnfit").converged


@pytest.mark.parametrize(
    ("command_line", "exit_code"), [(f"{REPORT_COMMAND} out.json", 0), (REJECTED_REPORT_COMMAND, 3)]
)
def test_broken_pipe_changes_neither_outputs_nor_exit_code(command_line, exit_code):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        result = run_command(command_line, stdout=pipe)
    assert (result.returncode, result.stderr) == (exit_code, "")
    assert json.loads(Path("out.json").read_text())["fit"]["converged"]


@requires_full_device
@pytest.mark.parametrize(
    ("command_line", "exit_code", "message"),
    [
        ("--help >/dev/full", 1, NO_SPACE_MESSAGE),
        ("report 2>/dev/full", 2, ""),
        (f"{REJECTED_REPORT_COMMAND} >/dev/full", 3, NO_SPACE_MESSAGE),
    ],
)
def test_exit_code_with_a_full_stream(command_line, exit_code, message):
    result = run_command(command_line)
    assert (result.returncode, result.stderr) == (exit_code, message)


def test_output_to_stdout_moves_the_summary_to_stderr():
    Path("stdout").symlink_to("/dev/fd/1")
    result = run_command(f"{REPORT_COMMAND} stdout")
    assert json.loads(result.stdout)["fit"]["converged"]
    assert "The checks" in result.stderr


def build_signal_setup_code(signal_name):
    """Return code that raises the signal `signal_name` when the temporary file is complete."""
    return (
        "import signal\n"
        "from tensornormal.io import atomic\n"
        f"atomic._copy_permissions = lambda *_: signal.raise_signal(signal.{signal_name})\n"
    )


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_termination_leaves_the_old_output_and_no_temporary_directory(
    output_directory, signal_name
):
    Path("model.tnfit").write_text("old")
    reset_code = f"signal.signal(signal.{signal_name}, signal.SIG_DFL)"
    result = run_command(FIT_COMMAND, build_signal_setup_code(signal_name) + reset_code)
    assert result.returncode == 128 + signal.Signals[signal_name]
    assert result.stderr == f"Terminated by {signal_name}.\n"
    assert sorted(path.name for path in output_directory.iterdir()) == ["data.nc", "model.tnfit"]
    assert Path("model.tnfit").read_text() == "old"


@pytest.mark.parametrize("redirection", ["", ">&- 2>&-"])
def test_report_with_worker_processes_needs_no_standard_stream(redirection):
    result = run_command(f"{REPORT_COMMAND} out.json -o page.html --jobs 2 {redirection}")
    assert (result.returncode, result.stderr) == (0, "")
    assert "<img" in Path("page.html").read_text("utf-8")


def test_interrupt_of_the_process_group_prints_no_traceback_of_a_worker():
    setup = (
        "import os, signal\n"
        "from tensornormal.cli import checking\n"
        "from tensornormal.linalg.workers import Task\n"
        "def interrupt(*_):\n"
        "    if future := Task(tuple).future:\n"
        "        future.result()\n"
        "    os.killpg(os.getpid(), signal.SIGINT)\n"
        "os.setsid()\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "checking.diagnose = interrupt"
    )
    result = run_command(f"{REPORT_COMMAND} out.json -o page.html --jobs 2", setup)
    assert (result.returncode, result.stderr) == (130, "\nInterrupted.\n")


def test_ignored_hangup_stays_ignored():
    Path("model.tnfit").touch()
    ignore_code = "signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    assert run_command(FIT_COMMAND, build_signal_setup_code("SIGHUP") + ignore_code).returncode == 0
    assert tn.load("model.tnfit").converged
