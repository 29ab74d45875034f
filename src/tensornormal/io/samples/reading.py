"""Read the sample files, and stack them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf
from pathlib import Path

import xarray

from ...errors import InputError
from ...messages import Message
from ...naming import format_count, format_list
from ..candidates import MAX_CELLS
from ..formats import DELIMITED_TEXT, FORMAT_BY_SUFFIX, find_suffix, read_array
from ..request import DIMS_OPTION, ReadRequest
from .alignment import count_shared_labels
from .paths import FileListing
from .sample import Sample
from .stacking import stack_samples

DEFAULT_SAMPLE_DIM = "sample"
# Tables that describe the samples, those that the command exports, and text that may be prose.
AUXILIARY_NAME = re.compile(
    r"(?<![a-z])(read[ _-]?me|licen[cs]e|notes?|meta(data)?|concentrations?|sample[ _-]?list"
    r"|scores|loadings|weights|coefficients)(?![a-z])|^core\.|\.txt$",
    re.I,
)
# Bounds the cost of building and trying templates, if every file has its own labels.
MAX_TEMPLATE_COUNT = 8

type TemplateReader = Callable[[Path], Sample | None]


def read_samples(
    listing: FileListing, request: ReadRequest, on_progress: Callable[[str], None]
) -> xarray.DataArray:
    """Return the files stacked along the first of `request.dims`. `request.path` is not used."""
    sample_dim, *file_dims = request.dims or [DEFAULT_SAMPLE_DIM]
    reader = _SampleReader(replace(request, dims=file_dims, max_eager_cells=inf))
    auxiliary_paths = _find_auxiliary_paths(listing.paths)
    samples: list[Sample] = []
    errors: dict[Path, Message] = {}
    cell_count = 0
    for completed_count, path in enumerate(listing.paths, 1):
        try:
            samples.append(reader.read_sample(path))
        except InputError as error:
            errors[path] = _explain_error(error, path, sample_dim, is_first=not samples)
            if path not in auxiliary_paths:
                raise InputError(errors[path]) from error.__cause__
            listing.skip_path(path, "cannot be read as a sample")
            continue
        if (cell_count := cell_count + samples[-1].values.size) > MAX_CELLS:
            raise InputError(f"The files up to {path} exceed the limit of {MAX_CELLS:,} cells.")
        on_progress(f"{completed_count} of {len(listing.paths)}")
    if not samples:
        raise InputError(next(iter(errors.values())))
    samples = _skip_unrelated_tables(samples, auxiliary_paths, listing)
    request.notes += [
        f"Read {format_count(len(samples), 'file')} along the axis {sample_dim}.",
        *listing.describe_skipped_paths(),
        *_merge_notes(samples),
    ]
    return stack_samples(samples, sample_dim, request.notes)


class _SampleReader:
    """Reads a file through the template of an earlier one if it matches, or else in full."""

    def __init__(self, request: ReadRequest) -> None:
        self.request = request
        self.templates: list[TemplateReader | None] = []

    def read_sample(self, path: Path) -> Sample:
        is_text = FORMAT_BY_SUFFIX.get(find_suffix(path)) == DELIMITED_TEXT
        for template in filter(None, self.templates if is_text else ()):
            if sample := template(path):
                return sample
        request = replace(self.request, path=path, notes=[], positional_dims=[])
        array = read_array(request)
        if array.dtype.kind not in "fiub" or not array.size:
            raise InputError(f"{path} holds no real numbers, but {array.size} of {array.dtype}.")
        has_named_axes = len(request.positional_dims) < array.ndim
        sample = Sample(path, array.values, array, has_named_axes, request.notes)
        if is_text and len(self.templates) < MAX_TEMPLATE_COUNT:
            self.templates.append(_build_template_reader(sample, request))
        return sample


def _build_template_reader(sample: Sample, request: ReadRequest) -> TemplateReader | None:
    from ..tables.template import build_template  # deferred: it needs an optional library

    if (template := build_template(request, sample.layout)) is None:
        return None

    def read_sample(path: Path) -> Sample | None:
        values = template.read_values(path)
        return None if values is None else replace(sample, path=path, values=values)

    return read_sample


def _explain_error(error: InputError, path: Path, sample_dim: str, *, is_first: bool) -> Message:
    """Return the message of `error`, with the name of the file and the likely remedy."""
    message = Message("" if str(path) in str(error) else f"In {path}: ", error.args[0])
    if is_first and DIMS_OPTION in message:
        message += Message(
            " For several files, the first name in ",
            DIMS_OPTION,
            f", here {sample_dim!r}, is that of the new axis, and the others apply to each file.",
        )
    return message + " If this file is not a sample, select the others with a pattern or a list."


def _find_auxiliary_paths(paths: list[Path]) -> set[Path]:
    """Return the files whose names suggest that they are not samples.

    A keyword that half of the files share, as in concentration_1.csv, suggests nothing.
    """
    keywords = {
        path: match[0].lower() for path in paths if (match := AUXILIARY_NAME.search(path.name))
    }
    counts = Counter(keywords.values())
    return {
        path
        for path, keyword in keywords.items()
        if (counts[keyword] == 1 or 2 * counts[keyword] < len(paths)) and path.exists()
    }


def _skip_unrelated_tables(
    samples: list[Sample], auxiliary_paths: set[Path], listing: FileListing
) -> list[Sample]:
    """Return `samples` without the auxiliary files that have an axis of unrelated labels."""
    regular_samples = (sample for sample in samples if sample.path not in auxiliary_paths)
    reference_indexes = list(next(regular_samples, samples[0]).layout.indexes.values())
    retained_samples = []
    for sample in samples:
        if sample.path not in auxiliary_paths or all(
            any(count_shared_labels(index, reference) for reference in reference_indexes)
            for index in sample.layout.indexes.values()
        ):
            retained_samples.append(sample)
        else:
            listing.skip_path(sample.path, "its labels are not those of the samples")
    return retained_samples


def _merge_notes(samples: list[Sample]) -> Iterable[str]:
    """Yield each distinct note once, with the names of its files unless all have it."""
    names_by_note: dict[str, list[str]] = {}
    for sample in samples:
        for note in dict.fromkeys(sample.notes):
            names_by_note.setdefault(note, []).append(sample.path.name)
    for note, names in names_by_note.items():
        yield note if len(names) == len(samples) else f"In {format_list(names)}: " + note
