"""llama.cpp's graphs with a mixture of experts as the feed-forward layer."""

from dataclasses import replace

from .decoder import BLOCK
from .graph import Graph

MLP = f"{BLOCK}.mlp"
SHARED = f"{MLP}.shared_expert"
ROUTED_NODES = {
    "ffn_moe_logits.{}": f"{MLP}.gate",
    "ffn_moe_topk.{}": f"{MLP}.chosen",
    "ffn_moe_weights_norm.{}": f"{MLP}.chosen_weights",
    "ffn_moe_down.{}": f"{MLP}.experts",
    "ffn_moe_out.{}": MLP,
}
# The shared expert's nodes have the names that a dense layer's have elsewhere.
SHARED_NODES = {
    "ffn_moe_out.{}": f"{MLP}.routed",
    "ffn_gate.{}": f"{SHARED}.gate_proj",
    "ffn_up.{}": f"{SHARED}.up_proj",
    "ffn_swiglu.{}": f"{SHARED}.gated",
    "ffn_shexp.{}": f"{SHARED}.down_proj",
    "shared_expert_gate.{}": f"{MLP}.shared_expert_gate",
    "ffn_out.{}": MLP,
}


def with_experts(dense: Graph, has_shared_expert: bool = False) -> Graph:
    nodes = {**dense.nodes, **ROUTED_NODES, **(SHARED_NODES if has_shared_expert else {})}
    return replace(dense, nodes=nodes, with_heads=rf"{dense.with_heads}|experts$")
