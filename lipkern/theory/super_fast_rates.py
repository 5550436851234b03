"""The bounds of "Super-fast Rates". They concern global minimisers, and are computed in logarithms."""

from lipkern.theory._capacity import log_covering_number, parameter_lipschitz, penalised_radius
from lipkern.theory._excess_risk import excess_risk_bound, network_teacher_bound, small_score_bound
from lipkern.theory._smooth_teacher import approximation_sizes, smooth_teacher_bound

__all__ = [
    "approximation_sizes",
    "excess_risk_bound",
    "log_covering_number",
    "network_teacher_bound",
    "parameter_lipschitz",
    "penalised_radius",
    "small_score_bound",
    "smooth_teacher_bound",
]
