"""Mistakes that are derived from the failing model itself, by rules, where `mistakes/` lists them one by one."""

from refzoo.goldens.diagnose.mistakes.mistake import Mistake

from . import caches, fused, inputs, terms, weights
from .scene import Scene

# Where two rules give the same tensor, the earlier one is named.
RULES = (
    weights.other_weights,
    weights.other_layers,
    weights.outside_the_blocks,
    fused.other_splits,
    inputs.swapped_steps,
    inputs.repeated_steps,
    inputs.other_inputs,
    terms.wrong_terms,
    inputs.other_streams,
    caches.other_contents,
    terms.stale_outputs,
)


def derived_mistakes(scene: Scene) -> list[Mistake]:
    """Blocks of one kind give the same mistakes, which are kept once."""
    by_cause = {mistake.cause: mistake for rule in RULES for mistake in rule(scene)}
    return list(by_cause.values())
