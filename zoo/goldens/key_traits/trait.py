"""What a comparison must know about a tensor, beyond its shape."""

from enum import Enum, auto


class Trait(Enum):
    ROW_FOR_EACH_TOKEN = auto()
    LOGITS = auto()  # It has a column for each token of the vocabulary.
    POSITIONS_SECOND = auto()  # Heads or channels come first.
    NO_POSITIONS = auto()  # It is a state after the pass's last token, and is judged as one position.
    READS_A_WINDOW = auto()  # Only its first few positions depend on what came before the pass.
    READS_A_STATE = auto()  # It depends on what its layer kept of earlier tokens, which no mask can hide.
    PROBABILITIES = auto()  # It is attention's weights, [heads, queries, keys].
    CHOICES = auto()  # It is each token's experts, [T, k], in any order.
    IN_CHOSEN_ORDER = auto()  # Its second axis is in the order of those choices.
    ONE_LOGIT = auto()  # It is a sigmoid's input, whose error counts no more for being near 0.
    NORM = auto()
    BATCH_NORM = auto()
    ENDS_IN_PADDING = auto()  # A port may leave its last position out.
    ENCODER_FRAMES = auto()  # A port may have one more frame, which is padding.
    FRAMES_AS_KEYS = auto()  # Only its keys are such frames, and its queries are tokens.
    FRAME_OFFSETS = auto()  # It has a row for each offset between two frames.
