"""Plots. Each function draws on `ax`, or on a new figure, and returns the axes."""

from .heads import class_probabilities, decision_terms, ranking, similarity
from .layers import attention, chosen_experts, decay, expert_load, logit_lens, patching
from .results import calibration, errors, quantisation_error, training_curve
from .speech import cross_attention, log_mel

__all__ = [
    "attention",
    "calibration",
    "chosen_experts",
    "class_probabilities",
    "cross_attention",
    "decay",
    "decision_terms",
    "errors",
    "expert_load",
    "log_mel",
    "logit_lens",
    "patching",
    "quantisation_error",
    "ranking",
    "similarity",
    "training_curve",
]
