"""A golden's keys, and what they say about their tensors. A comparison may have no model to ask."""

import re
from enum import Enum
from functools import lru_cache

from refzoo.display.terminal import inert_line

from .inputs import QUESTIONS, STEPS

_PREFIX = re.compile(rf"({STEPS.word}|{QUESTIONS.word})\.\d+\.")
NAMES_SHOWN = 3


class Trait(Enum):
    """Each value is a pattern for the keys that have the trait."""

    ROW_FOR_EACH_TOKEN = r"^(lm_head|proj_out|model\.(decoder\.)?layers\.\d+)$"
    LOGITS = r"(^|\.)(lm_head|proj_out)$"  # It has a column for each token of the vocabulary.
    # Heads or channels come first.
    POSITIONS_SECOND = r"\.probs$|^model\.encoder\.(layers\.\d+\.conv|subsampling\.layers)\."
    NO_POSITIONS = r"linear_attn\.state$"  # It is a state after the pass's last token, and is judged as one position.
    # Only its first few positions depend on what came before the pass.
    READS_A_WINDOW = r"linear_attn\.(conv1d|act_fn)$"
    # It depends on what its layer kept of earlier tokens, which no mask can hide.
    READS_A_STATE = r"linear_attn\.(conv1d|act_fn|readout|state)$"
    PROBABILITIES = r"\.probs$"  # It is attention's weights, [heads, queries, keys].
    CHOICES = r"\.chosen$"  # It is each token's experts, [T, k], in any order.
    IN_CHOSEN_ORDER = r"\.chosen_weights$|mlp\.experts$"  # Its second axis is in the order of those choices.
    ONE_LOGIT = r"\.shared_expert_gate$"  # It is a sigmoid's input, whose error counts no more for being near 0.
    NORM = r"norm[^.]*$"
    BATCH_NORM = r"^model\.encoder\.layers\.\d+\.conv\.norm$"
    ENDS_IN_PADDING = r"^front_end$"  # A port may leave its last position out.
    # A port may have one more frame, which is padding.
    ENCODER_FRAMES = r"front_end|model\.encoder|decoder\.proj|encoder_attn\.([kv]_proj|attend\.probs)"
    FRAMES_AS_KEYS = r"encoder_attn\.attend\.probs$"  # Only its keys are such frames, and its queries are tokens.
    FRAME_OFFSETS = r"(encode_positions|relative_k_proj)$"  # It has a row for each offset between two frames.


@lru_cache(maxsize=2**16)
def has_trait(key: str, trait: Trait) -> bool:
    return re.search(trait.value, key) is not None


def split_key(key: str) -> tuple[str, str]:
    """A golden's key to its pass, such as "step.2." or "", and its module path."""
    found = _PREFIX.match(key)
    prefix = found[0] if found else ""
    return prefix, key.removeprefix(prefix)


def is_choices(key: str) -> bool:
    return has_trait(key, Trait.CHOICES)


def logits_key(key: str) -> str:
    """The key of the router's logits, from that of another part of the same `Experts`."""
    return f"{key.rpartition('.')[0]}.gate"


def choices_key(key: str) -> str:
    return f"{key.rpartition('.')[0]}.chosen"


def some_names(title: str, names: list[str]) -> str:
    shown = inert_line(", ".join(names[:NAMES_SHOWN]))
    more = ", …" if len(names) > NAMES_SHOWN else ""
    return f"{title} ({len(names)}): {shown}{more}"
