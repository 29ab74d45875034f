"""Turn termination signals into an exception, so that temporary files are removed."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import current_thread, main_thread
from types import FrameType

TERMINATION_SIGNALS = [
    signal_number for signal_number in signal.Signals if signal_number.name in ("SIGTERM", "SIGHUP")
]


class Terminated(KeyboardInterrupt):
    """A `KeyboardInterrupt`, because libraries cancel their work on it and propagate it."""

    def __init__(self, signal_number: int) -> None:
        self.signal = signal.Signals(signal_number)


def _raise_terminated(signal_number: int, frame: FrameType | None) -> None:
    raise Terminated(signal_number)


@contextmanager
def handle_termination() -> Iterator[None]:
    """Raise `Terminated` on each signal with a default action. Ignored ones stay ignored."""
    with ExitStack() as stack:
        for signal_number in TERMINATION_SIGNALS:
            if (
                current_thread() is main_thread()
                and signal.getsignal(signal_number) is signal.SIG_DFL
            ):
                stack.callback(
                    signal.signal, signal_number, signal.signal(signal_number, _raise_terminated)
                )
        yield
