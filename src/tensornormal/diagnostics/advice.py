"""The remedies that findings suggest, limited to those that are safe for the checked model."""

from math import prod

from ..estimation.candidates import MIN_RESIDUAL_FIBERS_PER_SLICE
from ..estimation.existence import Maximum, classify_maximum
from ..estimation.specification import MAX_AUTO_DENSE_SIZE
from .design import CheckDesign


def offer_transformation(design: CheckDesign, clause: str) -> str:
    """Return `clause`, which suggests a change of the data, if the mean's form survives that."""
    return clause if design.model.mean.allows_transformation else ""


def suggest_structure(design: CheckDesign, mode: int, names: list[str] | None = None) -> str:
    """Return a sentence on what to do about a factor of `mode` that is too simple.

    `names` lists structures that are known to fit; by default, the dense ones with a maximum.
    """
    model = design.model
    if model.mean_covariance is not None:
        return "That affects intervals and imputations more than the components."
    if not model.free_scale:
        return 'Leave the scale out, and try "auto" there.'
    # A named dense factor can absorb a component of a low-rank mean, or have no maximum with it.
    names = [] if model.mean.needs_start_search else names or _list_dense_structures(design, mode)
    return f"Try {' or '.join(f'"{name}"' for name in names or ['auto'])} there."


def _list_dense_structures(design: CheckDesign, mode: int) -> list[str]:
    model, count = design.model, design.training_count or design.observation_count
    ranks, factors = model.covariance.ranks, model.covariance.separable_part.factors
    fiber_count = model.mean.count_residual_fibers(ranks, mode) if count == 1 else None
    if ranks[mode] > MAX_AUTO_DENSE_SIZE or (
        fiber_count is not None and fiber_count < MIN_RESIDUAL_FIBERS_PER_SLICE
    ):
        return []
    sizes = [rank for other, rank in enumerate(ranks) if other == mode or factors[other].is_dense]
    # A fitted mean can cost as much as one observation.
    usable_count = count - model.mean.design_rank - (model.mean.needs_covariance and count > 1)
    maximum = classify_maximum(sizes, usable_count * prod(ranks) // prod(sizes), False)
    has_maximum = maximum is Maximum.UNIQUE and (fiber_count is None or fiber_count > ranks[mode])
    return ["full", "shrunk"] if has_maximum else ["shrunk"]
