"""Per-sample gradient norms, the empirical NTK and Lipschitz bounds for unchanged PyTorch modules."""

import importlib as _importlib
import pkgutil as _pkgutil
import typing as _typing

# In a checkout this folder hides the installed one, which holds the native module.
__path__ = _pkgutil.extend_path(__path__, __name__)

from lipkern import nn, rates, results
from lipkern._base.errors import UnsupportedModel
from lipkern._diagnostics import explain, show_config
from lipkern._gradients.clipping import clipped_grads
from lipkern._gradients.norms import grad_norms, parameter_grad_norms
from lipkern._lipschitz.domains import Ball, Box
from lipkern._lipschitz.jacobians import jacobian_norms
from lipkern._lipschitz.lower import lipschitz_lower
from lipkern._lipschitz.radius import certified_radius
from lipkern._lipschitz.upper import lipschitz_bounds, lipschitz_upper
from lipkern._ntk.dense import empirical_ntk
from lipkern._ntk.operator import NTKOperator
from lipkern._ntk.spectrum import ntk_spectrum
from lipkern._training.fit import fit
from lipkern._training.optimizer import LipschitzGD
from lipkern._training.structure import project_

if _typing.TYPE_CHECKING:
    from lipkern import experiments, margin, reference, theory

__all__ = [
    "Ball",
    "Box",
    "LipschitzGD",
    "NTKOperator",
    "UnsupportedModel",
    "certified_radius",
    "clipped_grads",
    "empirical_ntk",
    "experiments",
    "explain",
    "fit",
    "grad_norms",
    "jacobian_norms",
    "lipschitz_bounds",
    "lipschitz_lower",
    "lipschitz_upper",
    "margin",
    "nn",
    "ntk_spectrum",
    "parameter_grad_norms",
    "project_",
    "rates",
    "reference",
    "results",
    "show_config",
    "theory",
]


def __getattr__(name: str) -> _typing.Any:
    if name in __all__:  # a module that most programs never need
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
