"""Keep a failing standard output or standard error from aborting the command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from io import TextIOBase
from typing import TextIO, cast

import click

from ..messages import get_command_text
from ..results.summary import escape_control_characters


def print_note(note: str | Warning) -> None:
    click.echo(f"Note: {escape_control_characters(get_command_text(note))}", err=True)


class GuardedStream(TextIOBase):
    """Escapes what `stream` cannot encode, and discards all text after a write error."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream
        self.error: OSError | None = None

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self.stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return self.stream is not None and self.stream.isatty()

    def write(self, text: str) -> int:
        escaped = text.encode(self.encoding, "backslashreplace").decode(self.encoding)
        if self.stream is not None and escaped:
            try:
                self.stream.write(escaped)
                self.stream.flush()
            except OSError as error:
                # Python would otherwise flush the buffer again at exit, and exit with 120.
                with suppress(OSError):
                    self.stream.close()
                self.stream, self.error = None, error
        return len(text)


@contextmanager
def guard_streams() -> Iterator[None]:
    """Report a write error on standard output at exit, unless its reader closed the pipe."""
    stdout, stderr = GuardedStream(sys.stdout), GuardedStream(sys.stderr)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
        try:
            yield
        except SystemExit as request:
            if stdout.error is None or isinstance(stdout.error, BrokenPipeError):
                raise
            stderr.write(f"Error: Cannot write standard output: {stdout.error.strerror}.\n")
            sys.exit(request.code or 1)
