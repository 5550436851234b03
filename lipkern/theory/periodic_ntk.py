"""The networks, bounds and orders of growth of "Periodic NTK"."""

from lipkern.theory.memorising import MemorisingNetwork, memorising_network
from lipkern.theory.periodic_bounds import (
    FeatureBounds,
    feature_bounds,
    feature_lipschitz,
    ntk_gradient_bound,
)
from lipkern.theory.periodic_networks import coordinate_network, predicted_ntk_diagonal
from lipkern.theory.periodic_orders import GrowthCurve, assumed_feature_lipschitz, growth_curve

__all__ = [
    "FeatureBounds",
    "GrowthCurve",
    "MemorisingNetwork",
    "assumed_feature_lipschitz",
    "coordinate_network",
    "feature_bounds",
    "feature_lipschitz",
    "growth_curve",
    "memorising_network",
    "ntk_gradient_bound",
    "predicted_ntk_diagonal",
]
