"""The group of subcommands, its error handling and its exit codes."""

import shlex
import sys
import warnings
from typing import Any

import click

from .. import __version__
from ..errors import (
    ApproximationWarning,
    ConvergenceWarning,
    IllPosedError,
    InputError,
    SupportWarning,
)
from ..linalg.workers import skip_final_collection
from ..messages import get_command_text
from ..results.summary import escape_control_characters
from .signals import Terminated, handle_termination
from .streams import guard_streams, print_note
from .subcommands import SUBCOMMANDS

EXIT_INTERRUPTED = 130
# A shell reports a process that a signal ended as this plus the signal's number.
SIGNAL_EXIT_BASE = 128


class CommandGroup(click.Group):
    """Ends every expected failure with one message, and no traceback."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        skip_final_collection()
        with guard_streams():
            return super().main(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["command"] = shlex.join(["tensornormal", *args])
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with handle_termination(), warnings.catch_warnings():
                for category in (ConvergenceWarning, SupportWarning):  # the summaries report these
                    warnings.simplefilter("ignore", category)
                warnings.simplefilter("default", ApproximationWarning)
                warnings.showwarning = lambda message, *_, **__: print_note(message)
                return super().invoke(ctx)
        except (InputError, IllPosedError) as error:
            raise click.ClickException(escape_control_characters(get_command_text(error))) from None
        except MemoryError as error:
            raise click.ClickException(f"Out of memory. {error}") from None
        except Terminated as termination:
            click.echo(f"Terminated by {termination.signal.name}.", err=True)
            sys.exit(SIGNAL_EXIT_BASE + termination.signal)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            sys.exit(EXIT_INTERRUPTED)


@click.group(
    cls=CommandGroup, commands=SUBCOMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__)
def main() -> None:
    """Fit tensor-normal models to multiway data, and check whether they can be trusted.

    \b
    Exit codes:
      0    done, whatever the verdict
      1    the data, the model or an output cannot be used
      2    the command line is wrong
      3    with --strict, the checks reject the model
      130  interrupted
      143  terminated by SIGTERM (129 for SIGHUP)
    """
