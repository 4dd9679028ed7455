"""llama.cpp's graph of a plain decoder, whose blocks have attention and a gated feed-forward layer."""

from .graph import Follows, Graph

BLOCK = "model.layers.{}"
ATTENTION = f"{BLOCK}.self_attn"

GRAPH = Graph(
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
