"""Q4_K_M GGUFs whose blocks are drawn at random, so that their weights are never held as floats."""

from dataclasses import dataclass, replace
from math import prod

import gguf
import torch

from refzoo.loaders.checkpoint import Export, Quantised
from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.dialects.gguf_model import entries
from refzoo.loaders.dialects.text import text_gguf
from refzoo.loaders.weights import skeleton
from refzoo.ops.blocks import block_size

SPREAD = 0.02  # the standard deviation of a matrix's values
POOL = 4096  # blocks
# Where a block has its float16 factors, and values for them that give about that spread around zero.
FACTORS = {"Q4_K": (slice(0, 4), [6e-5, 7.5 * 6e-5]), "Q6_K": (slice(208, 210), [1.5e-5])}


@dataclass(frozen=True)
class DrawnBlocks:
    """Stands in for a `Stored` tensor of `shape`."""

    kind: str
    pool: torch.Tensor  # blocks [N, bytes]
    shape: tuple[int, ...]

    def raw(self):
        values, _ = block_size(self.kind)
        return self.pool[torch.randint(len(self.pool), (prod(self.shape) // values,))]


def write_drawn(path, config, tokenizer, pool_of):
    """`pool_of` takes the name of a matrix in the file to its type and some blocks, or to None for float32."""
    shapes = {name: tuple(like.shape) for name, like in skeleton(config).state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]

    def unquantised(name):
        """A norm or a router."""
        return torch.ones(shapes[name]) if len(shapes[name]) == 1 else SPREAD * torch.randn(shapes[name])

    export = Export(config, shapes, unquantised, "F32", tokenizer, {"name": path.stem})
    in_file = entries(export, text_gguf.table(config), lambda _: "F32")
    matrices = {name: entry.shape for name, entry in in_file.items() if len(entry.shape) > 1}
    drawn = {name: DrawnBlocks(*pool, shape) for name, shape in matrices.items() if (pool := pool_of(name))}
    with replacing_file(path) as file:
        text_gguf.write(replace(export, quantised=Quantised(gguf.LlamaFileType.MOSTLY_Q4_K_M, drawn)), file)


def write_random_q4_k_m(path, config, tokenizer):
    """For a tied, dense model, without llama.cpp. As there, the embedding and half of V and down are in Q6_K."""
    torch.manual_seed(0)
    pools = {}
    for kind, (place, factors) in FACTORS.items():
        pools[kind] = torch.randint(256, (POOL, block_size(kind)[1]), dtype=torch.uint8)
        pools[kind][:, place] = torch.tensor(factors, dtype=torch.float16).view(torch.uint8)
    layers = range(0, config.num_hidden_layers, 2)
    finer = {f"blk.{layer}.{role}.weight" for layer in layers for role in ("attn_v", "ffn_down")}
    finer.add("token_embd.weight")

    def pool_of(name):
        kind = "Q6_K" if name in finer else "Q4_K"
        return kind, pools[kind]

    write_drawn(path, config, tokenizer, pool_of)
