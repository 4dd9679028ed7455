"""The traits of a speech model's own keys."""

from .trait import Trait

PATTERNS = {
    Trait.ROW_FOR_EACH_TOKEN: r"^(proj_out|model\.decoder\.layers\.\d+)$",
    Trait.LOGITS: r"(^|\.)proj_out$",
    Trait.POSITIONS_SECOND: r"^model\.encoder\.(layers\.\d+\.conv|subsampling\.layers)\.",
    Trait.BATCH_NORM: r"^model\.encoder\.layers\.\d+\.conv\.norm$",
    Trait.ENDS_IN_PADDING: r"^front_end$",
    Trait.ENCODER_FRAMES: r"front_end|model\.encoder|decoder\.proj|encoder_attn\.([kv]_proj|attend\.probs)",
    Trait.FRAMES_AS_KEYS: r"encoder_attn\.attend\.probs$",
    Trait.FRAME_OFFSETS: r"(encode_positions|relative_k_proj)$",
}
