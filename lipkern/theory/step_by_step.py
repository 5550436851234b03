"""The bounds and problems of "Step by Step". Its method is `lipkern.LipschitzGD`."""

from lipkern.theory.convergence import convergence_bound, local_smoothness
from lipkern.theory.generalisation import generalisation_bound
from lipkern.theory.planning import TrainingBounds, bounds_before_training, scale_for_target
from lipkern.theory.regression import LinearDescent, forrester, franke, gaussian_mlp, linear_descent

__all__ = [
    "LinearDescent",
    "TrainingBounds",
    "bounds_before_training",
    "convergence_bound",
    "forrester",
    "franke",
    "gaussian_mlp",
    "generalisation_bound",
    "linear_descent",
    "local_smoothness",
    "scale_for_target",
]
