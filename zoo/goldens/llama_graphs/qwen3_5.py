"""llama.cpp's graph of Qwen3.5. Its value heads lie in the file's order, and its states are transposed."""

from dataclasses import replace

from torch import Tensor

from . import decoder
from .decoder import ATTENTION, BLOCK
from .graph import Follows

LINEAR = f"{BLOCK}.linear_attn"
MIXED_ROWS = f"{LINEAR}.in_proj_qkv.weight"
VALUE_ROWS = f"{LINEAR}.in_proj_z.weight"
HEAD_ROWS = f"{LINEAR}.in_proj_b.weight"


def _heads_last(values: Tensor) -> Tensor:
    """[T, H, 1] to [1, T, H]."""
    return values.permute(2, 0, 1)


GRAPH = replace(
    decoder.GRAPH,
    nodes={
        **decoder.GRAPH.nodes,
        "model.input_embed": "model.embed_tokens",
        "linear_attn_qkv_mixed.{}": f"{LINEAR}.in_proj_qkv",
        "conv_output_raw.{}": f"{LINEAR}.conv1d",
        "conv_output_silu.{}": f"{LINEAR}.act_fn",
        "q_conv_predelta.{}": f"{LINEAR}.q_norm",
        "k_conv_predelta.{}": f"{LINEAR}.k_norm",
        "beta.{}": f"{LINEAR}.in_proj_b",
        "beta_sigmoid.{}": f"{LINEAR}.beta",
        "alpha.{}": f"{LINEAR}.in_proj_a",
        "gate.{}": f"{LINEAR}.decay",
        "attn_output.{}.VIEW": f"{LINEAR}.readout",  # In a layer that attends, a product has this name.
        "new_state.{}": f"{LINEAR}.state",
        "z.{}": f"{LINEAR}.in_proj_z",
        "final_output.{}": f"{LINEAR}.norm",
        "linear_attn_out.{}": f"{LINEAR}.out_proj",
        "Qcur_full.{}": f"{ATTENTION}.q_proj",
        "attn_pregate.{}": f"{ATTENTION}.attend",
        "gate_sigmoid.{}": f"{ATTENTION}.gate",
        "attn_gated.{}": f"{ATTENTION}.gated",
        "attn_residual.{}": f"{BLOCK}.attn_residual",
        "attn_post_norm.{}": f"{BLOCK}.post_attention_layernorm",
    },
    rearranged={
        f"{LINEAR}.in_proj_b": _heads_last,
        f"{LINEAR}.beta": _heads_last,
        f"{LINEAR}.state": lambda values: values.mT,
    },
    channels_follow={
        f"{LINEAR}.in_proj_qkv": Follows(MIXED_ROWS),
        f"{LINEAR}.conv1d": Follows(MIXED_ROWS),
        f"{LINEAR}.act_fn": Follows(MIXED_ROWS),
        f"{LINEAR}.in_proj_b": Follows(HEAD_ROWS),
        f"{LINEAR}.beta": Follows(HEAD_ROWS),
        f"{LINEAR}.in_proj_a": Follows(HEAD_ROWS),
        f"{LINEAR}.decay": Follows(HEAD_ROWS),
        f"{LINEAR}.readout": Follows(HEAD_ROWS, axis=1),
        f"{LINEAR}.state": Follows(HEAD_ROWS, axis=0),
        f"{LINEAR}.in_proj_z": Follows(VALUE_ROWS),
        f"{LINEAR}.norm": Follows(VALUE_ROWS),
    },
    with_heads=rf"{decoder.GRAPH.with_heads}|(readout|state)$",
)
