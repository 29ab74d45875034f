"""`tensornormal project`."""

from typing import Any

import click
import numpy as np

from ...data.frame import Frame
from ...io.atomic import write_atomically
from ...messages import get_command_text
from ...results.projection import ProjectionRecord
from ...results.sample_axis import find_sample_axis, split_frame
from ...results.summary import Summary
from .. import options
from ..components import parse_sample_mode
from ..export import write_table
from ..inputs import load_model, read_samples
from ..output_paths import prepare_outputs
from ..outputs import write_results
from ..streams import print_note


@click.command("project")
@click.argument("model", type=options.PATH)
@options.add_input_options
@options.add_sample_mode_option
@click.option(
    "-o", "--output", type=options.PATH, metavar="TABLE.csv", help="Write the table here."
)
@options.add_json_option
def run_project(**params: Any) -> None:
    """Score the new samples in FILE on the loadings of a saved CP or Tucker MODEL, and test whether
    each fits them.
    """
    prepare_outputs(params)
    model = load_model(params["model"], params)
    model.record.require_factorization("A projection")
    mode = parse_sample_mode(model, params)
    axis = find_sample_axis(model.record.data, model.record.model.mean.is_shared, mode)
    _, modes = split_frame(model.record.data, axis)
    data = _add_absent_slices(read_samples(params, len(modes.shape)), modes)
    record = model.project_samples(data, mode).record
    labels, notes = _list_labels(record), [*map(get_command_text, record.list_notes())]
    table = record.build_table(range(len(labels)), record.scores.shape[1])
    click.echo(Summary.from_sections(record.format_title(), [table, notes]))
    if path := params["output"]:
        with write_atomically(path) as temporary_path:
            write_table(temporary_path, _build_table(record, labels))
        click.echo(f"\nWrote the table to {path}.")
    if path := params["json_path"]:
        arrays = {name: getattr(record, name) for name in ("scores", "standard_errors", "p_values")}
        lists = {name: values.tolist() for name, values in arrays.items()}
        write_results(path, {"projection": {"samples": labels, **lists, "notes": notes}})


def _add_absent_slices(data: Any, modes: Frame) -> Any:
    """Add as missing cells the slices of `modes` that `data` lacks, if it has no unknown labels."""
    for mode, dim in enumerate(modes.dims):
        expected, actual = modes.get_labels(mode), data.indexes.get(dim)
        if expected is None or actual is None or not actual.is_unique:
            continue
        if len(absent := np.flatnonzero(~expected.isin(actual))) and actual.isin(expected).all():
            slices = modes.names.format_slices(mode, absent)
            print_note(f"The new data lacks {slices}. Those cells are taken as missing.")
            data = data.reindex({dim: expected})
    return data


def _list_labels(record: ProjectionRecord) -> list[Any]:
    """Return a label for each sample, which keeps its type if the samples lie along one axis."""
    samples = record.data.samples
    if len(samples.shape) != 1:
        return [*map(record.format_sample, range(len(record.scores)))]
    labels = samples.get_labels(0)
    return [*range(samples.shape[0])] if labels is None else labels.tolist()


def _build_table(record: ProjectionRecord, labels: list[Any]) -> Any:
    import pandas

    columns = {"sample": pandas.Series(labels, dtype=object), "p_value": record.p_values}
    for name, values in ("score", record.scores), ("standard_error", record.standard_errors):
        columns |= {f"{name}_{component}": column for component, column in enumerate(values.T)}
    return pandas.DataFrame(columns)
