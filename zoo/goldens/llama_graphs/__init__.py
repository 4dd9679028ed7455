"""The names in llama.cpp's graphs.

A family whose graph is not the plain decoder's has a file of its own here, and a row in `GRAPHS`. That file makes a
new `Graph`, or extends `decoder.GRAPH` with `dataclasses.replace`.
"""

from refzoo.models import DecoderConfig, Qwen3_5Config, Qwen3_5MoeConfig, Qwen3MoeConfig

from . import decoder, qwen3_5
from .experts import with_experts
from .graph import Graph

GRAPHS: dict[type[DecoderConfig], Graph] = {
    DecoderConfig: decoder.GRAPH,
    Qwen3MoeConfig: with_experts(decoder.GRAPH),
    Qwen3_5Config: qwen3_5.GRAPH,
    Qwen3_5MoeConfig: with_experts(qwen3_5.GRAPH, has_shared_expert=True),
}


def graph_of(config: DecoderConfig) -> Graph:
    """That of the config's class, or else of its nearest base."""
    return next(GRAPHS[kind] for kind in type(config).__mro__ if kind in GRAPHS)
