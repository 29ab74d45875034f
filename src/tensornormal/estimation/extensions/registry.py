"""The values of `nonseparable`, and their application to a fit."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...covariance.base import Covariance
from ...covariance.nonseparable.two_terms import Nugget, TwoTerms
from ...errors import InputError
from ...messages import format_option
from ...naming import format_count
from ..joint_fit import Estimate
from .base import Extension, ExtensionTask
from .cell_variance import CellVariance
from .core import Core
from .sums import SecondTerm

# In the order in which they are applied: each transforms the covariance of those before it.
EXTENSIONS: dict[str, Extension] = {
    extension.name: extension
    for extension in (
        SecondTerm(Nugget, excludes="two_terms"),
        SecondTerm(TwoTerms, excludes="nugget"),
        CellVariance(),
        Core(),
    )
}
OPTION = format_option("nonseparable")


def parse_extensions(option: Any) -> list[Extension]:
    """Return the extensions that `option` names: None, one name or several."""
    if option is None:
        return []
    names = [*option] if isinstance(option, Iterable) and not isinstance(option, str) else [option]
    for name in names:
        if not isinstance(name, str) or name not in EXTENSIONS:
            choices = ", ".join(EXTENSIONS)
            raise InputError("Unknown " + OPTION + f" value {name!r}. Choose from {choices}.")
    return [extension for name, extension in EXTENSIONS.items() if name in names]


def list_applicable_extensions(covariance: Covariance) -> list[str]:
    """Return the names of the extensions that can be applied after those of `covariance`."""
    names = [*EXTENSIONS]
    for name in covariance.describe_extensions():
        later_names = names[names.index(name) + 1 :]
        names = [each for each in later_names if each != EXTENSIONS[name].excludes]
    return names


def check_extensions(extensions: Sequence[Extension], observation_count: int, rank: int) -> None:
    """Refuse what no data of `observation_count` observations and a design of `rank` determines."""
    names = [extension.name for extension in extensions]
    for extension in extensions:
        if extension.excludes in names:
            raise InputError(
                OPTION + f" cannot combine {extension.name} and {extension.excludes}: a nugget is "
                "a second term with diagonal factors, and no basis diagonalizes three. Choose one."
            )
        if extension.min_replicate_count > max(observation_count - rank, 0):
            raise InputError(
                extension.option + f" needs {extension.min_replicate_count + rank} or more "
                f"observations with this mean, to estimate how far it can trust them, but the data "
                f"has {format_count(observation_count, 'observation')}. Use nugget or two_terms, "
                "or name the axis of the observations with " + format_option("sample_dim") + "."
            )


def extend_estimate(
    estimate: Estimate, extensions: Sequence[Extension], task: ExtensionTask
) -> Estimate:
    """Apply `extensions` in turn to a separable `estimate`."""
    if not extensions:
        return estimate
    if estimate.is_exact:
        raise InputError("The mean fits the data exactly, so " + OPTION + " has no noise to fit.")
    optimum = estimate.optimum
    for index, extension in enumerate(extensions, 1):
        is_start = any(later.refits_covariance for later in extensions[index:])
        optimum = extension.extend_fit(optimum, task.loosen_tolerance() if is_start else task)
    notes = [extension.note for extension in extensions if extension.note]
    return replace(estimate, optimum=optimum, notes=estimate.notes + notes)
