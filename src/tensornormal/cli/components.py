"""Apply the options that concern the components of a low-rank fit."""

from typing import Any

from .. import Fit
from ..messages import format_option
from ..report.page import ComponentOptions, parse_component_options
from ..results.components import find_components
from .arguments import parse_axis
from .streams import print_note


def parse_sample_mode(model: Fit, params: dict[str, Any]) -> int | str | None:
    return params["sample_mode"] and parse_axis(params["sample_mode"], model.record.data.frame)


def read_component_options(model: Fit, params: dict[str, Any]) -> ComponentOptions:
    """Validate --sample-mode and --color-by. A rank search may have left no components for them."""
    if find_components(model.record):
        sample_mode = parse_sample_mode(model, params)
        return parse_component_options(model.record, sample_mode, params.get("color_by"))
    for name in filter(params.get, ("sample_mode", "color_by")):
        mean_name = model.record.model.mean.name
        print_note(format_option(name) + f" has no effect: the mean ({mean_name}) has no scores.")
    return parse_component_options(model.record, None, None)
