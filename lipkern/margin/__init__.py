"""The classifier, the data and the risks of "Super-fast Rates". Its bounds are in `lipkern.theory`."""

from typing import TYPE_CHECKING, Any

from lipkern.margin.networks import fit_clipped_networks
from lipkern.margin.risks import bayes_risk, excess_risk, margin_profile
from lipkern.margin.teachers import teacher_data, tent_teacher

if TYPE_CHECKING:
    from lipkern.margin.classifier import ClippedReLUClassifier

__all__ = [
    "ClippedReLUClassifier",
    "bayes_risk",
    "excess_risk",
    "fit_clipped_networks",
    "margin_profile",
    "teacher_data",
    "tent_teacher",
]


def __getattr__(name: str) -> Any:
    if name == "ClippedReLUClassifier":  # scikit-learn is optional, and slow to import
        from lipkern.margin.classifier import ClippedReLUClassifier

        return ClippedReLUClassifier
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
