"""Display the progress of long operations, on a terminal only."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import current_thread, main_thread
from time import monotonic
from typing import Any

from ..results.summary import escape_control_characters

# An operation that ends sooner displays nothing, which avoids flicker.
DISPLAY_DELAY_SECONDS = 1.0
COUNT_STATUS = re.compile(r"(\d+) of (\d+)")


@dataclass
class RemainingTimeEstimator:
    """Extrapolates the rate of the current run. A count that does not rise starts another run."""

    run_start: float = 0.0
    last_elapsed: float = 0.0
    last_count: int = 0

    def estimate_seconds(self, count: int, total: int, elapsed: float) -> float:
        if count <= self.last_count:
            self.run_start = self.last_elapsed
        self.last_elapsed, self.last_count = elapsed, count
        return (elapsed - self.run_start) * (total - count) / count


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that takes a status text and displays it after `title`.

    A status such as "20 of 99" also displays the time remaining.
    """
    start_time = monotonic()
    estimator = RemainingTimeEstimator()
    spinner: Any = None

    def update_progress(status: str) -> None:
        nonlocal spinner
        elapsed = monotonic() - start_time
        times = f"{format_duration(elapsed)} elapsed"
        if (match := COUNT_STATUS.search(status)) and int(match[1]):
            remaining = estimator.estimate_seconds(int(match[1]), int(match[2]), elapsed)
            times += f", about {format_duration(remaining)} remaining"
        if elapsed < DISPLAY_DELAY_SECONDS or not _can_show_progress():
            return
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        text = Text(escape_control_characters(f"{title}: {status} ({times})"))
        if spinner is None:
            console = Console(stderr=True)
            spinner = Spinner("line" if console.options.ascii_only else "dots", text)
            exit_stack.enter_context(
                Live(spinner, console=console, transient=True, redirect_stdout=False)
            )
        spinner.update(text=text)

    with ExitStack() as exit_stack:
        yield update_progress


def _can_show_progress() -> bool:
    """A display replaces `sys.stderr` until it ends, so those of two threads must not overlap."""
    is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
    return is_open and sys.stderr.isatty() and current_thread() is main_thread()
