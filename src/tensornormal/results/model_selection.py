"""The record of a model selection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from ..messages import Message, format_option
from ..naming import AxisNames, format_count
from ..selection.cross_validation import Candidate, Gain
from ..selection.models import BASELINE, ModelSearch
from .summary import Summary, Table


def format_options(
    candidate: Candidate, names: AxisNames, baseline_extensions: tuple[str, ...] = ()
) -> Message:
    """Return the options of `fit` that make the changes of `candidate`, for each interface."""
    extensions = candidate.nonseparable and baseline_extensions + candidate.nonseparable
    options = []
    if candidate.structures:
        keys = [names.dims[mode] if names.dims else mode for mode, _ in candidate.structures]
        pairs = [*zip(keys, (name for _, name in candidate.structures), strict=True)]
        entries = ", ".join(f'{_quote_key(key)}: "{name}"' for key, name in pairs)
        flags = " ".join(f"--covariance {key}={name}" for key, name in pairs)
        options.append(Message(f"covariance={{{entries}}}", command_text=flags))
    if candidate.family:
        options.append(format_option("family", candidate.family.name))
    if len(extensions) == 1:
        options.append(format_option("nonseparable", extensions[0]))
    elif extensions:
        listing = ", ".join(f'"{name}"' for name in extensions)
        flags = f"--nonseparable {','.join(extensions)}"
        options.append(Message(f"nonseparable=[{listing}]", command_text=flags))
    return Message(
        ", ".join(options), command_text=" ".join(option.command_text for option in options)
    )


def _quote_key(key: Any) -> str:
    return f'"{key}"' if isinstance(key, str) and key.isidentifier() else repr(key)


def format_gain(gain: Gain) -> str:
    return f"{gain.value:.3g} ± {gain.standard_error:.2g} nats per cell"


@dataclass(frozen=True, eq=False, repr=False)
class ModelSelectionRecord:
    """The outcome of a `ModelSearch`.

    Attributes:
        gains: Of each candidate over the baseline, in the order in which they were tried.
        failures: Why each other candidate could not be fitted.
        holds_out_cells: Whether the folds are scattered cells, not observations.
    """

    best: Candidate
    gains: dict[Candidate, Gain]
    failures: dict[Candidate, str]
    names: AxisNames
    baseline_extensions: tuple[str, ...]
    fold_count: int
    holds_out_cells: bool

    @classmethod
    def from_search(cls, search: ModelSearch, names: AxisNames) -> Self:
        validation, folds = search.validation, search.validation.folds
        gains = {each: validation.measure_gain(each, BASELINE) for each in validation.scores}
        holds_out_cells = folds[0].holds_out_cells
        extensions = tuple(validation.starts[()].covariance.describe_extensions())
        return cls(
            search.best, gains, search.failures, names, extensions, len(folds), holds_out_cells
        )

    def format_candidate(self, candidate: Candidate) -> Message:
        return format_options(candidate, self.names, self.baseline_extensions) or Message(
            "baseline"
        )

    @property
    def reason(self) -> Message:
        units = "scattered cells" if self.holds_out_cells else "consecutive observations"
        method = f"in {format_count(self.fold_count, 'fold')} of {units}"
        if self.best == BASELINE:
            return Message(f"No change predicts clearly better than the baseline, {method}.")
        return (
            self.format_candidate(self.best) + " predicts better than the baseline by "
            f"{format_gain(self.gains[self.best])}, {method}. No further change gains clearly."
        )

    def build_table(self) -> Any:
        import pandas

        index = pandas.Index(
            [str(self.format_candidate(each)) for each in self.gains], name="model"
        )
        rows = [
            {
                "gain": gain.value,
                "standard_error": gain.standard_error,
                "selected": each == self.best,
            }
            for each, gain in self.gains.items()
        ]
        return pandas.DataFrame(rows, index)

    def list_notes(self) -> list[str]:
        return [
            self.format_candidate(candidate) + " was left out. " + reason
            for candidate, reason in self.failures.items()
        ]

    def build_text_table(self, convert_text: Callable[[str], str]) -> Table:
        rows = [
            (
                convert_text(self.format_candidate(candidate)),
                f"{gain.value:+.4f}",
                f"{gain.standard_error:.4f}",
                "selected" if candidate == self.best else "",
            )
            for candidate, gain in self.gains.items()
        ]
        return Table(rows, ("model", "gain", "standard error", ""))

    def build_summary(self, convert_text: Callable[[str], str] = str) -> Summary:
        """`convert_text` gives each `Message` the wording of an interface."""
        notes = [*map(convert_text, self.list_notes())]
        return Summary.from_sections(
            convert_text(self.reason), [self.build_text_table(convert_text), notes]
        )
