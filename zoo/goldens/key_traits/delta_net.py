"""The traits of a Gated DeltaNet's keys."""

from .trait import Trait

PATTERNS = {
    Trait.NO_POSITIONS: r"linear_attn\.state$",
    Trait.READS_A_WINDOW: r"linear_attn\.(conv1d|act_fn)$",
    Trait.READS_A_STATE: r"linear_attn\.(conv1d|act_fn|readout|state)$",
}
