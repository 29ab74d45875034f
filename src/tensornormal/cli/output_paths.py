"""Check the paths of a subcommand's outputs, before any work is done."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from ..errors import InputError
from ..io.atomic import find_descriptor, require_writable
from .export import list_export_paths
from .inputs import list_data_files

STDOUT_DESCRIPTOR = 1
# The options that name an output file.
OUTPUT_OPTIONS = "output", "json_path"


def prepare_outputs(params: dict[str, Any]) -> None:
    """Raise if an output in `params` is unwritable, or would overwrite an input.

    Create the export directory. If an output is standard output, print to standard error.
    """
    outputs = [path for name in OUTPUT_OPTIONS if (path := params.get(name))]
    if directory := params.get("export_directory"):
        if any(path.is_dir() and path.resolve() == directory.resolve() for path in params["files"]):
            raise InputError(
                f"--export {directory} would put tables among the input files. Choose another "
                f"directory, such as {directory / 'results'}."
            )
        _create_directory(directory)
        outputs += list_export_paths(directory)
    if outputs:
        inputs = [*filter(None, [params.get("model")]), *params.get("at_files", ())]
        _check_paths(outputs, inputs + (list_data_files(params) if params["files"] else []))
    if any(find_descriptor(path) == STDOUT_DESCRIPTOR for path in outputs):
        click.get_current_context().with_resource(redirect_stdout(sys.stderr))


def _check_paths(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    reserved = {path.resolve() for path in inputs}
    for output in outputs:
        target = output.resolve()
        is_hard_link = target.exists() and any(
            path.exists() and target.samefile(path) for path in reserved
        )
        if is_hard_link or reserved & {target, *target.parents}:
            raise InputError(f"Writing {output} would overwrite an input or another output.")
        require_writable(output)
        reserved.add(target)


def _create_directory(directory: Path) -> None:
    """Create `directory` and its parents. Those that stay empty are removed at exit."""
    try:
        for path in reversed([directory, *directory.parents]):
            if not path.is_dir():
                path.mkdir()
                click.get_current_context().call_on_close(partial(_remove_if_empty, path))
    except OSError as error:
        cause = f"{path} is not a directory" if isinstance(error, FileExistsError) else None
        raise InputError(f"Cannot write to {directory}: {cause or error.strerror}.") from None


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
