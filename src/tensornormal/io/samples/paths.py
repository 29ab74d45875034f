"""Expand a list, a directory or a pattern to sample files, and name the samples after them."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..formats import SUFFIX_LIST, find_suffix, is_store
from ..request import format_choices

PATTERN_CHARACTER = re.compile(r"[*?[]")
# The lock files and metadata of editors and operating systems, documents, and saved fits.
NON_DATA_NAME = re.compile(
    r"(~\$|\.~lock\.|\._).*|\.DS_Store|\.git\w*|__MACOSX|Thumbs\.db|desktop\.ini|README|LICEN[CS]E"
    r"|.*\.(lock|html?|json|md|rst|pdf|docx?|png|svg|jpe?g|tnfit)",
    re.I,
)


@dataclass
class FileListing:
    """The paths that may be samples, and those that were skipped, by reason."""

    paths: list[Path] = field(default_factory=list)
    skipped_paths: dict[str, list[Path]] = field(default_factory=dict)

    def add_path(self, path: Path, *, is_explicit: bool) -> None:
        """Add `path`. Unless the user named it, skip it if it is hidden or has no known format."""
        if NON_DATA_NAME.fullmatch(path.name):
            self.skip_path(path, "not data")
        elif is_explicit:
            self.paths.append(path)
        elif path.name.startswith("."):
            self.skip_path(path, "hidden")
        elif path.is_dir() and not is_store(path):
            self.skip_path(path, "subdirectory")
        elif not (find_suffix(path) or is_store(path)):
            self.skip_path(path, "unsupported suffix")
        else:
            self.paths.append(path)

    def skip_path(self, path: Path, reason: str) -> None:
        self.skipped_paths.setdefault(reason, []).append(path)

    def describe_skipped_paths(self) -> list[str]:
        return [
            f"Skipped {format_choices(path.name for path in paths)} ({reason})."
            for reason, paths in self.skipped_paths.items()
        ]


def is_single_data_set(source: Any) -> bool:
    """Return whether `source` is one file or store, and not a list, a directory or a pattern."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    return is_store(path) if path.is_dir() else not _is_pattern(path)


def list_sample_files(source: Any) -> FileListing:
    """List the files of `source`. A sequence keeps its order; anything else is in natural order."""
    listing = FileListing()
    for entry in (entries := _parse_entries(source)):
        if is_single_data_set(entry):
            listing.add_path(entry, is_explicit=True)
        else:
            for path in sort_naturally(_expand_entry(entry)):
                listing.add_path(path, is_explicit=False)
    if not listing.paths:
        raise InputError(
            " ".join(
                [
                    f"There is no data file in {format_choices(map(str, entries)) or 'the list'}.",
                    *listing.describe_skipped_paths(),
                    f"Supported suffixes: {SUFFIX_LIST}.",
                ]
            )
        )
    for name, count in Counter(map(os.path.abspath, listing.paths)).most_common(1):
        if count > 1:
            raise InputError(f"{name} is listed {count} times. List each sample once.")
    return listing


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort `paths` without regard to case, and numbers by value, so that s2 precedes s10."""

    def compute_sort_key(path: Path) -> tuple[Any, str]:
        names = (*path.parent.parts, _remove_suffix(path.name))
        tokens = (re.split(r"(\d+)", name.casefold()) for name in names)
        return [
            [int(token) if index % 2 else token for index, token in enumerate(name_tokens)]
            for name_tokens in tokens
        ], str(path)

    return sorted(paths, key=compute_sort_key)


def build_sample_names(paths: Sequence[Path]) -> list[str]:
    """Return the stems of `paths`, with their directories, and then suffixes, if any are equal."""
    absolute_paths = [*map(os.path.abspath, paths)]
    prefix_length = len(os.path.commonpath([*map(os.path.dirname, absolute_paths)]))
    names = [
        os.fsencode(path[prefix_length:]).decode(errors="backslashreplace")
        for path in absolute_paths
    ]
    names = [name.replace(os.sep, "/").lstrip("/") for name in names]
    relative_stems = [*map(_remove_suffix, names)]
    stems = [stem.rpartition("/")[2] for stem in relative_stems]
    return next((labels for labels in (stems, relative_stems) if _are_unique(labels)), names)


def _are_unique(labels: list[str]) -> bool:
    return len(set(labels)) == len(labels)


def _remove_suffix(name: str) -> str:
    return name[: len(name) - len(find_suffix(name))]


def _is_pattern(path: Path) -> bool:
    return bool(PATTERN_CHARACTER.search(str(path))) and not os.path.lexists(path)


def _parse_entries(source: Any) -> list[Path]:
    is_collection = isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping)
    entries = list(source) if is_collection else [source]
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise InputError(
                "path must be a file, a directory, a pattern or a list of these, not "
                f"{type(entry).__name__}."
            )
    paths = [*map(Path, entries)]
    return sort_naturally(paths) if isinstance(source, Set | Iterator) else paths


def _expand_entry(entry: Path) -> list[Path]:
    """Return the entries of a directory, or the matches of a pattern."""
    if entry.is_dir():
        try:
            return list(entry.iterdir())
        except OSError as error:
            raise InputError(f"Cannot list the directory {entry}: {error.strerror}.") from None
    # Pattern characters in the name of an existing directory are literal.
    pattern = entry.expanduser()
    root = next(parent for parent in pattern.parents if parent.is_dir())
    # Unlike Path.glob, this does not descend into hidden directories.
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not matches:
        raise InputError(f"There is no file {entry}, and no file matches it as a pattern.")
    return [root / match for match in matches]
