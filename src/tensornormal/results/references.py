"""What projected samples are compared with, and what a fit keeps of it without its data."""

from typing import Any

from ..inference.residual_reference import ResidualReference, build_residual_reference
from ..inference.sample_model import SampleModel
from .fit import FitRecord, cache_per_fit
from .sample_axis import find_sample_axis


def build_sample_model(fit: FitRecord, axis: int) -> SampleModel:
    """Return the model of the slices along `axis` of the stacked data."""
    return SampleModel(fit.refit_start, fit.require_factorization("A projection"), axis)


def get_residual_reference(fit: FitRecord, axis: int) -> ResidualReference | None:
    """Return the reference of the projection test; None if it needs data that was not saved."""
    references = _get_references_by_axis(fit)
    if axis not in references and fit.has_data:
        model = build_sample_model(fit, axis)
        references[axis] = build_residual_reference(model, fit.numpy_data.values)
    return references.get(axis)


def collect_statistics(fit: FitRecord) -> dict[str, Any] | None:
    """Return the statistics of the data that a fit keeps if it is saved without the data."""
    if not fit.has_data:
        return fit.saved_statistics
    references = {}
    if fit.factorization is not None:
        axis = find_sample_axis(fit.data, fit.model.mean.is_shared)
        references = {axis: get_residual_reference(fit, axis)} | _get_references_by_axis(fit)
    return {"explained_variance": [*fit.explained_variance], "references": references}


@cache_per_fit
def _get_references_by_axis(fit: FitRecord) -> dict[int, ResidualReference]:
    return dict((fit.saved_statistics or {}).get("references", {}))
