"""Fit the model that the model options describe."""

from dataclasses import replace
from typing import Any, Literal

import click

from .. import Fit, RankSelection, fit, select_model, select_rank
from ..messages import get_command_text
from . import arguments

RANK_SEARCH_MODELS: dict[str, Literal["cp", "tucker"]] = {"cp:auto": "cp", "tucker:auto": "tucker"}


def check_model_options(params: dict[str, Any]) -> None:
    """Raise if an option does not apply to the mean. No data is needed."""
    mean = _get_mean_text(params)
    if params["ranks"] and _find_search_model(mean) is None:
        raise click.UsageError(f"--ranks needs --mean cp:auto or tucker:auto, not {mean}.")
    if params["nonnegative"] is not None and mean.partition(":")[0].strip().lower() != "cp":
        raise click.UsageError(f"--nonnegative needs a CP mean, such as --mean cp:3, not {mean}.")


def fit_model(data: Any, params: dict[str, Any]) -> tuple[Fit, RankSelection | None]:
    """Return the fit and any selection of its rank, and print both."""
    sample_dim = params["sample_dim"] and arguments.parse_axis(params["sample_dim"], data)
    settings: dict[str, Any] = {
        "sample_dim": sample_dim,
        "covariance": arguments.parse_covariance(params["covariance"], data, sample_dim),
        "missing": arguments.parse_numeric_codes(params["missing"]),
        "family": (params["family"] or "normal").lower(),
        "df": params["df"],
        "clusters": params["clusters"],
        "max_iter": params["max_iter"],
        "rng": params["seed"],
    }
    mean, selection = _get_mean_text(params), None
    nonnegative = arguments.parse_nonnegative(params["nonnegative"], data)
    extensions = arguments.parse_extension_names(params["nonseparable"])
    if search_model := _find_search_model(mean):
        search_settings = {"ranks": params["ranks"]} if params["ranks"] else {}
        search_settings |= {"nonnegative": nonnegative} if nonnegative else {}
        record = select_rank(data, model=search_model, **settings, **search_settings).record
        selection = RankSelection(replace(record, reason=get_command_text(record.reason)))
        click.echo(f"{selection}\n")
        settings["mean"] = record.mean
    else:
        settings["mean"] = arguments.parse_mean(mean, nonnegative)
    if params["select_model"]:
        settings |= {"family": params["family"] and settings["family"]}
        settings |= {"nonseparable": extensions} if extensions else {}
        model_selection = select_model(data, **settings)
        click.echo(f"{model_selection.record.build_summary(get_command_text)}\n")
        model = model_selection.best
    elif selection and not extensions:
        model = selection.fits[selection.rank]
    else:
        model = fit(data, nonseparable=extensions, **settings)
    model.notes = [*map(get_command_text, model.notes)]
    click.echo(f"{model}\n")
    return model, selection


def _get_mean_text(params: dict[str, Any]) -> str:
    is_low_rank = params["sample_dim"] is None or params["ranks"] or params["nonnegative"]
    return params["mean"] or ("cp:auto" if is_low_rank else "free")


def _find_search_model(mean: str) -> Literal["cp", "tucker"] | None:
    return RANK_SEARCH_MODELS.get(mean.lower().replace(" ", ""))
