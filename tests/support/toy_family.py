"""A family that only the tests know, added the way the manual says: a config, a block and one record.

Its odd layers replace attention by a leaky running sum, whose state can be neither masked nor rewound. Its even
layers attend through a window. Its GGUF stores the decay in another form than the module does. It scales its
embeddings.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import nn

from refzoo.loaders.dialects.text.family import TINY_SIZES
from refzoo.loaders.dialects.text.folder_keys import FolderKeys
from refzoo.loaders.dialects.text.gguf_keys import BLOCK_ROWS, GgufKeys
from refzoo.loaders.families import Family, register
from refzoo.loaders.tables import OtherValues, Row
from refzoo.models import DecoderConfig
from refzoo.ops import Attention, GatedFeedForward, KeysValues, LayerState, Mixer, RMSNorm, Rotate, attend_placed


@dataclass(frozen=True, kw_only=True)
class ToyConfig(DecoderConfig):
    sum_size: int = 64
    window: int = 24
    mixers: tuple[str, ...] = ("attention", "sum")  # one for each layer
    embedding_multiplier: float = 1.0  # Other families refuse this key.

    model_type: ClassVar[str] = "toy"

    def with_layers(self, count):
        return replace(self, num_hidden_layers=count, mixers=(self.mixers * count)[:count])

    def embedding(self):
        return ScaledEmbedding(self.vocab_size, self.hidden_size, self.embedding_multiplier)

    def block(self, layer):
        return Block(self, RunningSum(self) if self.mixers[layer] == "sum" else WindowedAttention(self))


class ScaledEmbedding(nn.Embedding):
    def __init__(self, rows, width, scale):
        super().__init__(rows, width)
        self.scale = scale

    def forward(self, ids):
        return super().forward(ids) * self.scale


class Total(LayerState):
    def __init__(self, total):
        self.total = total


class RunningSum(Mixer):
    def __init__(self, config):
        super().__init__()
        self.in_proj = nn.Linear(config.hidden_size, config.sum_size, bias=False)
        self.decay = nn.Parameter(torch.zeros(config.sum_size))
        self.out_proj = nn.Linear(config.sum_size, config.hidden_size, bias=False)

    def new_state(self, batch, capacity, dtype):
        return Total(self.decay.new_zeros(batch, len(self.decay), dtype=dtype))

    def forward(self, x, rotation, placement, state):
        state = state or self.new_state(len(x), 0, x.dtype)
        state.begin(placement)
        kept = torch.sigmoid(self.decay + 2)
        totals = []
        for token, value in enumerate(self.in_proj(x).unbind(1)):
            total = kept * state.total + value
            totals.append(total)
            is_real = torch.tensor(True) if placement.real is None else placement.real[:, token, None]
            state.total = torch.where(is_real.to(x.device), total, state.total)
        return self.out_proj(torch.stack(totals, 1) / 2)


class WindowedAttention(Mixer):
    obeys_masks = True

    def __init__(self, config):
        super().__init__()
        self.window = config.window
        self.heads = (config.num_key_value_heads, config.head_dim)
        self.q_proj = nn.Linear(config.hidden_size, config.num_attention_heads * config.head_dim)
        self.k_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * config.head_dim, bias=False)
        self.q_rope = Rotate()
        self.k_rope = Rotate()
        self.attend = Attention(config.head_dim**-0.5)
        self.o_proj = nn.Linear(config.num_attention_heads * config.head_dim, config.hidden_size, bias=False)

    def new_state(self, batch, capacity, dtype):
        return KeysValues(batch, capacity, *self.heads, dtype, self.q_proj.bias.device)

    def forward(self, x, rotation, placement, state):
        q, k, v = (layer(x).unflatten(-1, (-1, self.heads[1])) for layer in (self.q_proj, self.k_proj, self.v_proj))
        q, k = self.q_rope(q, rotation), self.k_rope(k, rotation)
        if state is not None:
            k, v = state.extend(k, v, placement)
        return self.o_proj(attend_placed(self.attend, q, k, v, placement, self.window))


class Block(nn.Module):
    def __init__(self, config, mixer):
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = mixer
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedFeedForward(config.hidden_size, config.intermediate_size)

    def forward(self, x, rotation, placement, state):
        x = x + self.self_attn(self.input_layernorm(x), rotation, placement, state)
        return x + self.mlp(self.post_attention_layernorm(x))


ROWS = {
    **BLOCK_ROWS,
    "self_attn.in_proj": "sum_in",
    "self_attn.out_proj": "sum_out",
    "self_attn.decay": Row("sum_decay", OtherValues(from_file=lambda x: x / -2, to_file=lambda x: x * -2)),
}

register(
    Family(
        config=ToyConfig,
        folder=FolderKeys(class_prefix="Toy"),
        gguf=GgufKeys(
            architecture="toy-gguf", own_keys={"sum_size": "ssm.inner_size", "embedding_multiplier": "embedding_scale"}
        ),
        block_rows=lambda config: ROWS,
        tiny=ToyConfig(**TINY_SIZES, sum_size=96, window=20, embedding_multiplier=1.5),
    )
)
