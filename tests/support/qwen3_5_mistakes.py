"""Qwen3.5's mistakes, each planted in one of transformers' layers, or in a plain loop in place of its DeltaNet."""

from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5 as hf

KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM = 2, 6, 8, 12
HEADS, HEAD, TURNED, BASE = 6, 16, 4, 1e7
KEYS = KEY_HEADS * KEY_DIM
FILE_ORDER = [0, 3, 1, 4, 2, 5]  # the value head at each place of a GGUF
GROUPED = [0, 0, 0, 1, 1, 1]  # the key head of each value head
ATTEND, ROPE = hf.eager_attention_forward, hf.apply_rotary_pos_emb


class LoopDeltaNet(nn.Module):
    """A port, a token at a time, on the weights of transformers' layer. Each keyword replaces one of its parts."""

    def __init__(self, theirs, **parts):
        super().__init__()
        for name in ("in_proj_qkv", "in_proj_a", "in_proj_b", "in_proj_z", "norm", "out_proj", "A_log", "dt_bias"):
            setattr(self, name, getattr(theirs, name))
        for name in ("conv1d", "act_fn", "q_norm", "k_norm", "beta", "decay", "readout", "state"):
            setattr(self, name, nn.Identity())
        self.taps = theirs.conv1d.weight[:, 0].T
        self.window = torch.zeros(3, self.taps.shape[1])
        self.matrix = torch.zeros(VALUE_HEADS, KEY_DIM, VALUE_DIM)
        self.position = 0
        self.key_heads = GROUPED
        self.scale = KEY_DIM**-0.5
        vars(self).update(parts)

    activate = staticmethod(F.silu)
    unit = staticmethod(hf.l2norm)
    rate = staticmethod(lambda a_log: -a_log.exp())
    route = staticmethod(lambda a, b: (a, b))
    recalled = staticmethod(lambda before, decayed: decayed)
    loses_window = staticmethod(lambda position: False)
    loses_matrix = staticmethod(lambda position: False)
    keep_window = staticmethod(lambda old, new, is_step: new)
    keep_matrix = staticmethod(lambda old, new, is_step: new)
    padding = staticmethod(lambda x: x[:0])

    def forward(self, hidden_states, **unused):
        x = hidden_states[0]
        count, is_step = len(x), self.position > 0
        if not is_step:
            x = torch.cat((x, self.padding(x)))
        positions = range(self.position, self.position + len(x))
        self.position += count

        def named(module, values):
            module(values[None, :count])
            return values

        def projected(layer):
            return torch.cat((layer(x[None, :count])[0], x[count:] @ layer.weight.T))

        window, convolved = self.window, []
        for position, mixed in zip(positions, projected(self.in_proj_qkv), strict=True):
            inputs = torch.cat((window * (not self.loses_window(position)), mixed[None]))
            convolved.append((inputs * self.taps).sum(0))
            window = inputs[1:]
        self.window = self.keep_window(self.window, window, is_step)
        activated = named(self.act_fn, self.activate(named(self.conv1d, torch.stack(convolved))))
        q = named(self.q_norm, self.unit(activated[:, :KEYS].view(-1, KEY_HEADS, KEY_DIM)))[:, self.key_heads]
        k = named(self.k_norm, self.unit(activated[:, KEYS : 2 * KEYS].view(-1, KEY_HEADS, KEY_DIM)))[:, self.key_heads]
        v = activated[:, 2 * KEYS :].view(-1, VALUE_HEADS, VALUE_DIM)
        a, b = self.route(projected(self.in_proj_a), projected(self.in_proj_b))
        beta = named(self.beta, b.sigmoid())
        g = named(self.decay, self.rate(self.A_log) * F.softplus(a + self.dt_bias))

        matrix, readouts = self.matrix, []
        for t, position in enumerate(positions):
            before = matrix * (not self.loses_matrix(position))
            decayed = before * g[t].exp()[:, None, None]
            missing = v[t] - torch.einsum("hkv,hk->hv", self.recalled(before, decayed), k[t])
            matrix = decayed + torch.einsum("hk,h,hv->hkv", k[t], beta[t], missing)
            readouts.append(torch.einsum("hkv,hk->hv", matrix, q[t] * self.scale))
        readout = self.readout(torch.stack(readouts)[None, :count])
        self.matrix = self.state(self.keep_matrix(self.matrix, matrix, is_step)[None])[0]
        return self.out_proj(self.norm(readout, self.in_proj_z(hidden_states).view(readout.shape)).flatten(2))


def loop(**parts):
    return lambda layer: setattr(layer, "linear_attn", LoopDeltaNet(layer.linear_attn, **parts))


def weights(path, function):
    return lambda layer: layer.get_parameter(path).data.copy_(function(layer.get_parameter(path).data).clone())


def forward(path, function):
    def plant(layer):
        module = layer.get_submodule(path)
        module.forward = lambda *inputs: function(module, *inputs)

    return plant


def during(owner, name, function):
    """Replaces a function while the layer runs."""

    def plant(layer):
        def patched(*args, forward=layer.forward, **kwargs):
            with mock.patch.object(owner, name, function):
                return forward(*args, **kwargs)

        layer.forward = patched

    return plant


def swap_weights(layer):
    net = layer.linear_attn
    net.in_proj_a.weight, net.in_proj_b.weight = net.in_proj_b.weight, net.in_proj_a.weight


def tiled(rows, first=0):
    return torch.cat((rows[:first], rows[first:].unflatten(0, (VALUE_HEADS, -1))[FILE_ORDER].flatten(0, 1)))


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def from_factors(q, k, v, g, right=hf.torch_chunk_gated_delta_rule, **options):
    """Multiplies each head's outputs by exp(G) · exp(−G), which is 1 until the second factor overflows."""
    readout, state = right(q, k, v, g=g, **options)
    return readout * (g.cumsum(1).exp() * (-g.cumsum(1)).exp())[..., None], state


def two_halves(x, *unused, **options):
    return (half.unflatten(-1, (HEADS, HEAD)) for half in x.flatten(2).split(HEADS * HEAD, -1))


def angles(turned=TURNED, spread=TURNED, base=BASE):
    def hook(module, args, kwargs):
        turns = (kwargs["position_ids"][..., None] * base ** -(torch.arange(0, turned, 2) / spread)).repeat(1, 1, 2)
        return args, kwargs | {"position_embeddings": (turns.cos(), turns.sin())}

    return lambda layer: layer.register_forward_pre_hook(hook, with_kwargs=True)


def adjacent(q, k, cos, sin):
    turn = torch.complex(cos, sin)[:, None, :, : TURNED // 2]
    for x in (q, k):
        turned = torch.view_as_real(torch.complex(x[..., :TURNED:2], x[..., 1:TURNED:2]) * turn).flatten(-2)
        yield torch.cat((turned, x[..., TURNED:]), -1)


def attention(change):
    """`change` takes and gives keys and values [B, K, S, Dh] and the additive mask."""
    return during(hf, "eager_attention_forward", lambda m, q, *rest, **options: ATTEND(m, q, *change(*rest), **options))


def heads_in_turn(module, q, k, v, mask, **options):
    with mock.patch.object(module, "num_key_value_groups", 1):
        return ATTEND(module, q, torch.cat([k] * 3, 1), torch.cat([v] * 3, 1), mask, **options)


def unseen_own_key(k, v, mask):
    is_step = mask is None or mask.shape[2] == 1
    return (k[:, :, :-1], v[:, :, :-1], None) if is_step else (k, v, mask)


def linear(part, prefix=""):
    return f"{prefix}model.layers.2.linear_attn.{part}"


def full(part, prefix=""):
    return f"{prefix}model.layers.1.{part}"


PROMPT_IDS = list(range(40, 51))
STEP_POSITIONS = range(len(PROMPT_IDS), 99)
SWAPPED = "the projections a (for the decay) and b (for β) swapped"
DROPPED = "dropped when several tokens follow a cache, first at position"
PADDED = "zeroed padding after the prompt, left in the state"
OUT = full("self_attn.o_proj")
NORM = "post_attention_layernorm"


def every_fourth(position):
    return position % 4 == 0 and position not in STEP_POSITIONS


# The cause, the first wrong tensor, and how the mistake is planted in that tensor's layer.
PLANTS = [
    ("the convolution's taps reversed", linear("norm"), weights("linear_attn.conv1d.weight", lambda w: w.flip(-1))),
    ("no SiLU after the convolution", linear("act_fn"), loop(activate=lambda x: x)),
    (
        "q or k divided by max(‖x‖, eps), in place of √(Σx² + eps)",
        linear("q_norm"),
        loop(unit=lambda x: x / x.norm(dim=-1, keepdim=True).clamp(min=1e-6)),
    ),
    ("an epsilon of 0.003 in the L2 norm of q or k", linear("q_norm"), loop(unit=lambda x: hf.l2norm(x, eps=3e-3))),
    ("a skipped Q/K norm", linear("q_norm"), loop(unit=lambda x: x)),
    (SWAPPED, linear("in_proj_b"), swap_weights),
    (SWAPPED, linear("beta"), loop(route=lambda a, b: (b, a))),
    (
        "−exp applied twice to A_log; a GGUF's ssm_a is already −exp(A_log)",
        linear("norm"),
        weights("linear_attn.A_log", lambda a_log: -a_log.exp()),
    ),
    ("A_log used as it is, in place of −exp(A_log)", linear("decay"), loop(rate=lambda a_log: a_log)),
    ("a decay without dt_bias", linear("norm"), weights("linear_attn.dt_bias", torch.zeros_like)),
    (
        "grouped value heads taken for tiled ones: head h reads key head h mod K",
        linear("readout"),
        loop(key_heads=[0, 1] * 3),
    ),
    (
        "a GGUF's tiled value heads taken for grouped ones: runs of them share a key head",
        linear("readout"),
        loop(key_heads=[GROUPED[FILE_ORDER.index(head)] for head in range(VALUE_HEADS)]),
    ),
    (
        "the value heads of in_proj_qkv in a GGUF's tiled order",
        linear("in_proj_qkv"),
        weights("linear_attn.in_proj_qkv.weight", lambda w: tiled(w, 2 * KEYS)),
    ),
    (
        "the value heads of in_proj_a in a GGUF's tiled order",
        linear("in_proj_a"),
        weights("linear_attn.in_proj_a.weight", tiled),
    ),
    (
        "the columns of out_proj in a GGUF's tiled order",
        linear("out_proj"),
        weights("linear_attn.out_proj.weight", lambda w: tiled(w.T).T),
    ),
    ("the delta rule's queries without their scale of 1/√(key size)", linear("readout"), loop(scale=1)),
    (
        "the decay applied after Sᵀk is read, in place of before",
        linear("readout"),
        loop(recalled=lambda before, decayed: before),
    ),
    (
        "an overflow in the chunked delta rule, where exp(Gᵢ − Gⱼ) is formed from factors or masked after the exp",
        linear("norm"),
        during(hf, "torch_chunk_gated_delta_rule", from_factors),
    ),
    (
        "the gate z applied before the norm, in place of after it",
        linear("norm"),
        forward("linear_attn.norm", lambda m, x, z: m.weight * rms(x * F.silu(z))),
    ),
    (
        "a sigmoid as the gated norm's gate, in place of SiLU",
        linear("norm"),
        lambda layer: setattr(layer.linear_attn.norm, "activation", "sigmoid"),
    ),
    ("a norm weight applied as 1 + w", linear("norm"), weights("linear_attn.norm.weight", lambda w: 1 + w)),
    (
        "a cached step that starts from an empty state",
        linear("readout", "step.0."),
        loop(loses_matrix=STEP_POSITIONS.__contains__),
    ),
    (
        "a cached step that does not store its state",
        linear("state", "step.0."),
        loop(keep_matrix=lambda old, new, is_step: old if is_step else new),
    ),
    (
        "a cached step whose convolution has an empty window",
        linear("conv1d", "step.0."),
        loop(loses_window=STEP_POSITIONS.__contains__),
    ),
    (
        "a cached step that does not move the convolution's window",
        linear("conv1d", "step.1."),
        loop(keep_window=lambda old, new, is_step: old if is_step else new),
    ),
    (f"the state {DROPPED} 4", linear("readout"), loop(loses_matrix=every_fourth)),
    (f"the state {DROPPED} 3", linear("readout"), loop(loses_matrix=lambda position: position == 3)),
    (f"the convolution's window {DROPPED} 4", linear("conv1d"), loop(loses_window=every_fourth)),
    (
        "a state that is kept in bfloat16",
        linear("state"),
        loop(keep_matrix=lambda old, new, is_step: new.bfloat16().float()),
    ),
    (
        "a state that is kept in float16",
        linear("state"),
        loop(keep_matrix=lambda old, new, is_step: new.half().float()),
    ),
    (PADDED, linear("state"), loop(padding=lambda x: 0 * x[:2])),
    (PADDED, linear("state"), loop(padding=lambda x: x.new_zeros(32 - len(x), x.shape[1]))),
    (
        "a convolution's window that is not empty at the start: it holds padding or another sample's tokens",
        linear("conv1d"),
        loop(window=torch.linspace(-1, 1, 3 * (2 * KEYS + VALUE_HEADS * VALUE_DIM)).view(3, -1)),
    ),
    (
        "queries and gates taken as the two halves of q_proj, where each head has its query and then its gate",
        full("self_attn.q_norm"),
        during(torch, "chunk", two_halves),
    ),
    ("SiLU as attention's gate, in place of the sigmoid", OUT, during(torch, "sigmoid", F.silu)),
    ("RoPE on the whole head, where only its first channels are rotated", OUT, angles(turned=HEAD, spread=HEAD)),
    ("RoPE frequencies spread over the whole head, in place of the rotated channels", OUT, angles(spread=HEAD)),
    ("RoPE pairing on adjacent pairs", OUT, during(hf, "apply_rotary_pos_emb", adjacent)),
    (
        "1 added to a norm weight twice; a GGUF already holds 1 + w",
        full(NORM),
        weights(f"{NORM}.weight", lambda w: w + 1),
    ),
    ("a norm weight applied as w, in place of 1 + w", full(NORM), forward(NORM, lambda m, x: m.weight * rms(x))),
    # The mistakes from here on are those of every family.
    ("a RoPE base (theta) of 10,000", OUT, angles(base=1e4)),
    ("a skipped Q/K norm", full("self_attn.k_norm"), forward("self_attn.k_norm", lambda m, x: x)),
    ("a norm epsilon of 0.003", full(NORM), lambda layer: setattr(layer.get_submodule(NORM), "eps", 3e-3)),
    (
        "a norm epsilon of 1e-05",
        linear("norm"),
        lambda layer: setattr(layer.linear_attn.norm, "variance_epsilon", 1e-5),
    ),
    ("a norm weight that is left out", full(NORM), forward(NORM, lambda m, x: rms(x))),
    ("a skipped norm", full(NORM), forward(NORM, lambda m, x: x)),
    (
        "a norm that subtracts the mean, as LayerNorm does",
        full(NORM),
        forward(NORM, lambda m, x: F.layer_norm(x, x.shape[-1:], 1 + m.weight, eps=1e-6)),
    ),
    (
        "a norm epsilon added outside the square root",
        linear("norm"),
        forward(
            "linear_attn.norm",
            lambda m, x, z: m.weight * F.silu(z) * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
        ),
    ),
    ("head grouping by h mod K", OUT, during(hf, "eager_attention_forward", heads_in_turn)),
    ("an attention scale of 1,", OUT, lambda layer: setattr(layer.self_attn, "scaling", 1.0)),
    ("no causal mask in attention", OUT, attention(lambda k, v, mask: (k, v, None))),
    (
        "a stale cache slot: the step does not see its own key",
        full("self_attn.o_proj", "step.0."),
        attention(unseen_own_key),
    ),
]
# These show in the tensors after the layer's first wrong one, when the port saves only its blocks' outputs.
SPARSE_PLANTS = [
    (
        f"the state and the convolution's window {DROPPED} 4",
        "model.layers.2",
        loop(loses_matrix=every_fourth, loses_window=every_fourth),
    ),
    (
        "a state that is kept in bfloat16",
        "step.0.model.layers.2",
        loop(keep_matrix=lambda old, new, is_step: new.bfloat16().float()),
    ),
    (PADDED, "step.0.model.layers.2", loop(padding=lambda x: 0 * x[:5])),
    ("the delta rule's queries without their scale of 1/√(key size)", "model.layers.2", loop(scale=1)),
    ("queries and gates taken as the two halves of q_proj", "model.layers.1", during(torch, "chunk", two_halves)),
]
