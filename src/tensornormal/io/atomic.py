"""Write an output: replace a regular file atomically, or copy to a pipe or a device."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import InputError


@contextmanager
def write_atomically(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path whose contents go to `path` unless the block raises."""
    with _create_temporary_path(path) as (temporary_path, is_stream):
        yield temporary_path
        if is_stream:
            _copy_to_stream(temporary_path, Path(path))
        else:
            target = Path(path).resolve()
            if target.exists():
                _copy_permissions(target, temporary_path)
            temporary_path.replace(target)


def require_writable(path: str | PathLike[str]) -> None:
    """Raise the `InputError` that writing one byte to `path` would, without changing `path`."""
    with _create_temporary_path(path) as (temporary_path, _):
        temporary_path.write_bytes(b"\0")


def find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that a path such as /dev/stdout or /dev/fd/3 names, or None."""
    if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    is_valid_link = path.is_symlink() and path.exists()
    return find_descriptor(path.parent / path.readlink()) if is_valid_link else None


@contextmanager
def _create_temporary_path(path: str | PathLike[str]) -> Iterator[tuple[Path, bool]]:
    """Yield a path in a temporary directory of mode 700, and whether `path` is a stream."""
    try:
        is_stream = _inspect_output(Path(path))
        target = Path(path).resolve()
        parent = None if is_stream else target.parent
        if parent and not parent.is_dir():
            raise OSError(f"the directory {parent} does not exist")
        try:
            directory = TemporaryDirectory(prefix=".tensornormal-", dir=parent)
        except PermissionError:
            raise OSError(f"no permission to create files in the directory {parent}") from None
        with directory:
            yield Path(directory.name, target.name), is_stream
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


def _inspect_output(path: Path) -> bool:
    """Return whether `path` is a stream. Raise `OSError` if it exists and cannot be written."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        if Path("/dev/fd").resolve() in path.resolve().parents:
            raise OSError(errno.EBADF, "its file descriptor is closed") from None
        return False
    if (descriptor := find_descriptor(path)) is not None:
        os.write(descriptor, b"")  # fails unless the descriptor is open for writing
        return True
    if stat.S_ISDIR(mode):
        raise OSError("it is a directory")
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)):
        raise OSError("it is not a regular file, a pipe or a character device")
    if not os.access(path, os.W_OK):  # a rename would ignore the file's own permissions
        raise OSError("it is read-only")
    return not stat.S_ISREG(mode)


def _copy_to_stream(temporary_path: Path, path: Path) -> None:
    # Reopening a descriptor by its path would truncate a file that the shell opened to append.
    descriptor = find_descriptor(path)
    with (
        temporary_path.open("rb") as source,
        path.open("wb") if descriptor is None else open(descriptor, "wb", closefd=False) as stream,
    ):
        shutil.copyfileobj(source, stream)


def _copy_permissions(target: Path, temporary_path: Path) -> None:
    """Copy the mode, access control list, owner and group of `target` to `temporary_path`."""
    target_status = target.stat()
    with suppress(PermissionError):  # FAT and some network file systems have no per-file mode
        shutil.copystat(target, temporary_path)
        os.utime(temporary_path)
    if temporary_path.stat().st_gid != target_status.st_gid:
        try:
            os.chown(temporary_path, -1, target_status.st_gid)
        except OSError:  # the group's permissions must not pass to a different group
            temporary_path.chmod(stat.S_IMODE(target_status.st_mode) & ~stat.S_IRWXG)
    if temporary_path.stat().st_uid != target_status.st_uid:
        with suppress(OSError):  # only root may change the owner
            os.chown(temporary_path, target_status.st_uid, -1)
