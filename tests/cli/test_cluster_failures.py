"""The command on a Dask cluster that fails during the run."""

import subprocess
import sys
from contextlib import ExitStack

import dense
import pytest
import zarr

SCHEDULER_PROGRAM = """
import asyncio, dask, distributed, sys
dask.config.set({"distributed.scheduler.allowed-failures": int(sys.argv[1])})
async def serve():
    options = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
    async with distributed.Scheduler(**options) as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()
asyncio.run(serve())
"""
# This worker prints "executing" at its first task, and then blocks.
WORKER_PROGRAM = """
import asyncio, distributed, signal, sys
class Pause(distributed.WorkerPlugin):
    def transition(self, key, start, finish, **_):
        if finish == "executing":
            print("executing", flush=True)
            signal.pause()
async def serve():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "nthreads": 2}
    async with distributed.Worker(sys.argv[1], plugins=[Pause()], **options) as worker:
        print(worker.address, flush=True)
        await worker.finished()
asyncio.run(serve())
"""
COMMAND_PROGRAM = """
from tensornormal.data import chunked
from tensornormal.cli import cluster, main
cluster.CONNECT_TIMEOUT_SECONDS, cluster.WORKER_TIMEOUT_SECONDS = 5, 1
chunked.CHUNK_CELLS = 400
main()
"""
# The first waits for the cluster in a pass over chunks, the second in joblib.
COMMAND_LINES = {
    "chunks": "fit x.zarr --sample-dim 0 -o out",
    "simulations": "report x.zarr --in-memory --sample-dim 0 --json out",
}


@pytest.fixture
def start_process(tmp_path):
    with ExitStack() as stack:

        def start_program(program, *arguments, stderr=subprocess.DEVNULL):
            process = subprocess.Popen(
                [sys.executable, "-c", program, *arguments],
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_program


@pytest.mark.parametrize("stage", COMMAND_LINES)
@pytest.mark.parametrize(
    ("killed_process", "retry_count", "cause"),
    [
        ("scheduler", 3, "Lost the connection to the scheduler"),
        ("worker", 3, "lost all its workers"),
        ("worker", 0, "crashed the workers"),
    ],
)
def test_cluster_failure_gives_one_message(
    start_process, tmp_path, stage, killed_process, retry_count, cause
):
    zarr.save_array(tmp_path / "x.zarr", dense.draw_data(60, (4, 5)))
    scheduler = start_process(SCHEDULER_PROGRAM, str(retry_count))
    address = scheduler.stdout.readline().strip()
    worker = start_process(WORKER_PROGRAM, address)
    assert worker.stdout.readline().startswith("tcp://127.0.0.1:")
    arguments = *COMMAND_LINES[stage].split(), "--scheduler", address
    command = start_process(COMMAND_PROGRAM, *arguments, stderr=subprocess.PIPE)
    assert worker.stdout.readline() == "executing\n"
    (scheduler if killed_process == "scheduler" else worker).kill()
    _, message = command.communicate(timeout=120)
    assert command.returncode == 1
    assert message.count("\n") == 1, message
    assert cause in message
    assert [path.name for path in tmp_path.iterdir()] == ["x.zarr"]
