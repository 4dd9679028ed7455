"""The maths that models share. Knows no model and no file.

Shapes throughout the project: B batch, T new tokens or frames, S keys, D model width,
H query heads, K key/value heads, Dh head size, V vocabulary.
"""

from .attention import Attention, causal_mask
from .blocks import dequantize
from .cache import KVCache
from .causal_convolution import CausalConvolution
from .delta_net import GatedDeltaNet
from .delta_rule import DeltaRule
from .experts import Experts
from .feed_forward import FeedForward, GatedFeedForward
from .log_mel import LogMel
from .norms import LayerNorm, OffsetRMSNorm, RMSNorm
from .placement import Placement, attend_placed
from .pooling import Pool, UnitLength
from .rope import Llama3Scaling, LongRope, Rope, RopeConfig, Rotate, Yarn
from .states import KeysValues, LayerState, Mixer

__all__ = [
    "Attention",
    "CausalConvolution",
    "DeltaRule",
    "Experts",
    "FeedForward",
    "GatedDeltaNet",
    "GatedFeedForward",
    "KVCache",
    "KeysValues",
    "LayerNorm",
    "LayerState",
    "Llama3Scaling",
    "LogMel",
    "LongRope",
    "Mixer",
    "OffsetRMSNorm",
    "Placement",
    "Pool",
    "RMSNorm",
    "Rope",
    "RopeConfig",
    "Rotate",
    "UnitLength",
    "Yarn",
    "attend_placed",
    "causal_mask",
    "dequantize",
]
