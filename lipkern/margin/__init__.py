"""The classifier, the data and the risks of "Super-fast Rates". Its bounds are in `lipkern.theory`."""

import typing as _typing

from lipkern.margin._networks import fit_clipped_networks
from lipkern.margin._risks import MarginProfile, bayes_risk, excess_risk, margin_profile
from lipkern.margin._teachers import TeacherData, teacher_data, tent_teacher

if _typing.TYPE_CHECKING:
    from lipkern.margin._classifier import ClippedReLUClassifier

__all__ = [
    "ClippedReLUClassifier",
    "MarginProfile",
    "TeacherData",
    "bayes_risk",
    "excess_risk",
    "fit_clipped_networks",
    "margin_profile",
    "teacher_data",
    "tent_teacher",
]


def __getattr__(name: str) -> _typing.Any:
    if name == "ClippedReLUClassifier":  # scikit-learn is optional, and slow to import
        from lipkern.margin._classifier import ClippedReLUClassifier

        return ClippedReLUClassifier
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
