"""The traits of the keys that text backbones have, or that all models share."""

from .trait import Trait

PATTERNS = {
    Trait.ROW_FOR_EACH_TOKEN: r"^(lm_head|model\.layers\.\d+)$",
    Trait.LOGITS: r"(^|\.)lm_head$",
    Trait.POSITIONS_SECOND: r"\.probs$",
    Trait.PROBABILITIES: r"\.probs$",
    Trait.NORM: r"norm[^.]*$",
}
