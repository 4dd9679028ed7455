"""Which of our modules each node of a llama.cpp graph stands for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from refzoo.loaders.tables import ReorderedRows, Row, Table
from refzoo.models import DecoderConfig, ModelConfig, Qwen3_5Config, Qwen3_5MoeConfig, Qwen3MoeConfig, backbone_of

LAYER_NUMBER = re.compile(r"(?<=\.)\d+")


class Follows(NamedTuple):
    """One axis of a tensor has a channel for each row of a weight."""

    weight: str
    axis: int = -1


@dataclass(frozen=True, kw_only=True)
class Graph:
    """In every name, `{}` stands for a layer's number."""

    # Our path for a node, by "name.{}", by "name.{}.OPERATION" where names repeat, or by the weight that it applies.
    # Where two nodes have one path the later wins, so that a bias counts.
    nodes: Mapping[str, str]
    # For each path, the weight whose rows its channels follow. Where the file reorders those, llama.cpp's are too.
    channels_follow: Mapping[str, Follows]
    # For each path whose node has its three axes in another order than ours, what puts them right.
    rearranged: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    with_heads: str  # a pattern for the paths whose tensors have an axis of heads

    def path_of(self, name: str, operation: str, operand: str) -> str | None:
        """Our path for a node. `operand` is the name of its first operand."""
        by_weight = self._nodes.find(operand) if operand.endswith(".weight") else None
        dotted = re.sub(r"-(\d+)$", r".\1", name)
        row = by_weight or self._nodes.find(dotted) or self._nodes.find(f"{dotted}.{operation}")
        return row.name if row else None

    def in_our_layout(self, path: str, values: Tensor, row_of: Callable[[str], Row]) -> Tensor:
        """`values` are a node's first three axes. `row_of` says how the file holds one of our weights."""
        template = LAYER_NUMBER.sub("{}", path)
        if template in self.rearranged:
            values = self.rearranged[template](values)
        if template in self.channels_follow:
            weight, axis = self.channels_follow[template]
            transform = row_of(weight.format(*LAYER_NUMBER.findall(path))).transform
            if isinstance(transform, ReorderedRows):
                values = values.index_select(axis, transform.order(values.shape[axis]))
        return values if re.search(self.with_heads, path) else values[0]

    @cached_property
    def _nodes(self) -> Table:
        return Table(self.nodes)


BLOCK = "model.layers.{}"
ATTENTION = f"{BLOCK}.self_attn"

DECODER = Graph(
    nodes={
        "embd": "model.embed_tokens",
        "attn_norm.{}": f"{BLOCK}.input_layernorm",
        "Qcur.{}.MUL_MAT": f"{ATTENTION}.q_proj",
        "Kcur.{}.MUL_MAT": f"{ATTENTION}.k_proj",
        "Vcur.{}.MUL_MAT": f"{ATTENTION}.v_proj",
        "Qcur.{}.ADD": f"{ATTENTION}.q_proj",
        "Kcur.{}.ADD": f"{ATTENTION}.k_proj",
        "Vcur.{}.ADD": f"{ATTENTION}.v_proj",
        "Qcur_normed.{}": f"{ATTENTION}.q_norm",
        "Kcur_normed.{}": f"{ATTENTION}.k_norm",
        "Qcur.{}.ROPE": f"{ATTENTION}.q_rope",
        "Kcur.{}.ROPE": f"{ATTENTION}.k_rope",
        "kq_soft_max.{}": f"{ATTENTION}.attend.probs",
        "kqv_out.{}": f"{ATTENTION}.attend",
        "attn_out.{}": f"{ATTENTION}.o_proj",
        "blk.{}.attn_output.weight": f"{ATTENTION}.o_proj",  # Some graphs give this node no name.
        "ffn_inp.{}": f"{BLOCK}.attn_residual",
        "ffn_norm.{}": f"{BLOCK}.post_attention_layernorm",
        "ffn_gate.{}": f"{BLOCK}.mlp.gate_proj",
        "ffn_gate_b.{}": f"{BLOCK}.mlp.gate_proj",
        "ffn_up.{}": f"{BLOCK}.mlp.up_proj",
        "ffn_up_b.{}": f"{BLOCK}.mlp.up_proj",
        "ffn_swiglu.{}": f"{BLOCK}.mlp.gated",
        "ffn_out.{}": f"{BLOCK}.mlp.down_proj",
        "l_out.{}": BLOCK,
        "result_norm": "model.norm",
        "result_output": "lm_head",
    },
    channels_follow={
        f"{ATTENTION}.q_proj": Follows(f"{ATTENTION}.q_proj.weight"),
        f"{ATTENTION}.q_rope": Follows(f"{ATTENTION}.q_proj.weight"),
        f"{ATTENTION}.k_proj": Follows(f"{ATTENTION}.k_proj.weight"),
        f"{ATTENTION}.k_rope": Follows(f"{ATTENTION}.k_proj.weight"),
    },
    with_heads=r"([qk]_(norm|rope)|probs)$",
)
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


# Qwen3.5's value heads are in the file's order, and its states are transposed.
LINEAR = f"{BLOCK}.linear_attn"
MIXED_ROWS = f"{LINEAR}.in_proj_qkv.weight"
VALUE_ROWS = f"{LINEAR}.in_proj_z.weight"
HEAD_ROWS = f"{LINEAR}.in_proj_b.weight"


def _heads_last(values: Tensor) -> Tensor:
    """[T, H, 1] to [1, T, H]."""
    return values.permute(2, 0, 1)


QWEN3_5 = replace(
    DECODER,
    nodes={
        **DECODER.nodes,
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
    with_heads=rf"{DECODER.with_heads}|(readout|state)$",
)
GRAPHS: dict[type[DecoderConfig], Graph] = {
    DecoderConfig: DECODER,
    Qwen3MoeConfig: with_experts(DECODER),
    Qwen3_5Config: QWEN3_5,
    Qwen3_5MoeConfig: with_experts(QWEN3_5, has_shared_expert=True),
}
HEAD_NODES = {
    "decision": {"decision_scores": "head"},
    "embedding": {"result_embd_pooled": "pool"},  # llama.cpp leaves it to its callers to normalise.
    "rerank": {"cls.output.weight": "score", "result_embd_pooled": "probability"},
    "classification": {"cls.output.weight": "score", "result_embd_pooled": "probabilities"},
}


def graph_of(config: ModelConfig, task: str) -> Graph:
    """The backbone's graph, with the nodes of the task's head."""
    kind = type(backbone_of(config))
    graph = next(GRAPHS[base] for base in kind.__mro__ if base in GRAPHS)
    graph = replace(graph, nodes={**graph.nodes, **HEAD_NODES.get(task, {})})
    # `llama-server --rerank` reports only the first value.
    return replace(graph, rearranged={**graph.rearranged, "probability": lambda values: values[..., :1]})
