"""Run the command's work on a Dask cluster, and stop when the cluster fails."""

import logging
import signal
from _thread import interrupt_main
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event, Lock, Thread
from time import monotonic
from typing import Any

from ..errors import InputError

CONNECT_TIMEOUT_SECONDS = 10
# Long enough for Dask to restart a worker process that has crashed.
WORKER_TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.5


@contextmanager
def use_cluster(address: str, stores: Iterable[Path]) -> Iterator[None]:
    """Send the passes over chunks and the simulations to the Dask scheduler at `address`.

    The workers must be able to read each directory in `stores`.
    """
    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise InputError("--scheduler needs the package distributed, from the extra all.") from None
    from joblib import parallel_config

    with ExitStack() as exit_stack:
        # The client logs a traceback for each failed connection.
        exit_stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        try:
            client: Any = Client(address, timeout=CONNECT_TIMEOUT_SECONDS)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
        exit_stack.enter_context(client)
        exit_stack.enter_context(_Watchdog(client, address).watch_cluster())
        if not client.nthreads():
            raise InputError(
                f"The scheduler at {address} has no workers. Start one with dask worker."
            )
        # Zarr would read a store that does not exist as its fill value.
        for store in map(Path.resolve, stores):
            if not all(client.run(Path.is_dir, store).values()):
                raise InputError(f"Not every worker can see {store}. Put it on a shared disk.")
        with parallel_config("dask", wait_for_workers_timeout=WORKER_TIMEOUT_SECONDS):
            yield


class _Watchdog:
    """Interrupts the main thread when the cluster fails, as Dask and joblib would wait forever."""

    def __init__(self, client: Any, address: str) -> None:
        self.client, self.address = client, address
        self.stopped = Event()
        self.lock = Lock()  # orders `stopped.set` and the interrupt
        self.failure: str | None = None
        self.deadline = monotonic() + WORKER_TIMEOUT_SECONDS

    @contextmanager
    def watch_cluster(self) -> Iterator[None]:
        """Raise an `InputError` that names the failure, instead of the exception that it causes."""
        Thread(target=self._poll_cluster, name="tensornormal-watchdog", daemon=True).start()
        try:
            try:
                yield
            finally:
                with self.lock:
                    self.stopped.set()
        except InputError:
            raise
        except KeyboardInterrupt:
            if not self.failure:
                raise
        except Exception as error:
            self.failure = self._find_failure([error], is_overdue=isinstance(error, TimeoutError))
            if not self.failure:
                raise
        else:
            return
        raise InputError(self.failure)

    def _poll_cluster(self) -> None:
        while not self.stopped.wait(POLL_INTERVAL_SECONDS):
            errors = [future.exception for future in list(self.client.futures.values())]
            failure = self._find_failure(errors, is_overdue=monotonic() > self.deadline)
            with self.lock:
                if failure and not self.stopped.is_set():
                    self.failure = failure
                    interrupt_main(signal.SIGTERM)
                    return

    def _find_failure(self, errors: list[Any], is_overdue: bool) -> str | None:
        """`errors` has the exception, or None, of each task that the command waits for."""
        from distributed import KilledWorker

        disconnect_message = f"Lost the connection to the scheduler at {self.address}."
        if self.client.status != "running":
            return disconnect_message
        if any(isinstance(error, KilledWorker) for error in errors):
            return (
                f"A task crashed the workers of the scheduler at {self.address} repeatedly. "
                "See their logs, and check their memory limit."
            )
        try:
            has_workers = bool(self.client.nthreads())
        except Exception:  # OSError, or any error of a client that closes during the call
            return disconnect_message
        if has_workers or not errors:
            self.deadline = monotonic() + WORKER_TIMEOUT_SECONDS
        elif is_overdue:
            return (
                f"The scheduler at {self.address} lost all its workers, and none connected within "
                f"{WORKER_TIMEOUT_SECONDS} s. See their logs."
            )
        return None
