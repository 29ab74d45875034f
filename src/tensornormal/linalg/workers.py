"""Run tasks that hold the GIL in worker processes. No result depends on where a task runs."""

import atexit
import gc
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing import current_process
from threading import Lock
from typing import Any

# Each worker imports the libraries anew, and a report has too few tasks to repay that for more.
MAX_WORKER_COUNT = 3
# A worker exits after this many idle seconds, in case its parent was killed.
IDLE_TIMEOUT_SECONDS = 300
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Keeps a child process from importing modules from the working directory.
SAFE_PATH_VARIABLE = "PYTHONSAFEPATH"

_environment_lock = Lock()


@contextmanager
def set_environment_variable(name: str, value: str) -> Iterator[None]:
    previous_value, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[name]
        else:
            os.environ[name] = previous_value


class WorkerPool:
    """Gives each worker one task at a time, so that any other task can still be canceled."""

    def __init__(self, worker_count: int) -> None:
        # Unlike the standard library's pool, this one does not import the user's script again.
        from joblib.externals.loky import ProcessPoolExecutor

        self.worker_count = worker_count
        self.dispatcher = ThreadPoolExecutor(worker_count)
        # The pool's resource trackers inherit this process's environment, without `env`.
        with _environment_lock, set_environment_variable(SAFE_PATH_VARIABLE, "1"):
            self.executor = ProcessPoolExecutor(
                worker_count,
                timeout=IDLE_TIMEOUT_SECONDS,
                initializer=signal.signal,
                initargs=(signal.SIGINT, signal.SIG_IGN),
                env=dict.fromkeys([*THREAD_COUNT_VARIABLES, SAFE_PATH_VARIABLE], "1"),
            )
            self.executor.submit(tuple)  # the first call starts the processes

    def submit_call[Result](self, function: Callable[[], Result]) -> Future[Result]:
        return self.dispatcher.submit(lambda: self.executor.submit(_run_call, function).result())

    def shut_down(self) -> None:
        self.dispatcher.shutdown(cancel_futures=True)
        self.executor.shutdown()


_active_pool: ContextVar[WorkerPool | None] = ContextVar("active_pool", default=None)


def _run_call[Result](function: Callable[[], Result]) -> Result:
    """A warning fails the call, so that the parent repeats it under the user's filters."""
    with warnings.catch_warnings(action="error"):
        return function()


class Task[Result]:
    """A call that is offered to the workers of the enclosing `start_workers`, if there are any.

    They take the tasks in the order of creation, so ask for the results in the opposite order.
    """

    def __init__(self, function: Callable[[], Result]) -> None:
        pool = _active_pool.get()
        self.function, self.future = function, pool.submit_call(function) if pool else None

    def cancel_submission(self) -> None:
        if self.future:
            self.future.cancel()

    def get_result(self) -> Result:
        """Make the call in this process, unless a worker has started it and succeeds."""
        self.cancel_submission()
        future = self.future
        if future is None or future.cancelled() or future.exception():
            return self.function()
        return future.result()


def skip_final_collection() -> None:
    """Spare this process the garbage collection at exit, which traverses every imported library."""
    atexit.register(gc.freeze)


def run_tasks[Result](functions: Sequence[Callable[[], Result]]) -> list[Result]:
    """Return the result of each of `functions`, of which idle workers take the last."""
    tasks = [*map(Task, reversed(functions[1:]))]
    return [functions[0](), *(task.get_result() for task in reversed(tasks))]


def prepare_workers(function: Callable[[], Any]) -> None:
    """Offer `function`, which imports what later tasks need, once for each worker."""
    if pool := _active_pool.get():
        for _ in range(pool.worker_count):
            pool.submit_call(function)


@contextmanager
def start_workers(job_count: int) -> Iterator[None]:
    """Provide one worker fewer than `job_count`, which is as `n_jobs`."""
    from joblib.parallel import LokyBackend

    job_count = 1 if current_process().daemon else job_count  # a daemon cannot have children
    process_count = LokyBackend(nesting_level=0).effective_n_jobs(job_count)
    pool = None
    if process_count > 1:
        with suppress(OSError, NotImplementedError):  # the system provides no semaphores
            pool = WorkerPool(min(process_count - 1, MAX_WORKER_COUNT))
    if pool is None:
        yield
        return
    try:
        with _active_pool.set(pool):
            prepare_workers(skip_final_collection)  # the first call also imports this package
            yield
    finally:
        pool.shut_down()
