"""The traits of the keys of a mixture of experts."""

from .trait import Trait

PATTERNS = {
    Trait.CHOICES: r"\.chosen$",
    Trait.IN_CHOSEN_ORDER: r"\.chosen_weights$|mlp\.experts$",
    Trait.ONE_LOGIT: r"\.shared_expert_gate$",
}
