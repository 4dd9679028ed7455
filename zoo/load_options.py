"""The options of `load`. The functions that take a source pass them on, and the commands make their flags from them.

Nothing here imports torch, so that `refzoo --help` need not wait for it.
"""

from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, TypedDict

if TYPE_CHECKING:
    from refzoo.loaders.checkpoint import BaseName
    from refzoo.loaders.containers.sources import Source
    from refzoo.loaders.device_map import Devices
    from refzoo.loaders.dtypes import DType
    from refzoo.loaders.tokenizers.tokenizer import Tokenizer

Scope = Literal["model", "decoding", "replay"]


class Flag(NamedTuple):
    kind: type
    help: str
    scope: Scope = "model"  # which commands have it


class KeywordOptions(TypedDict, total=False):
    """The options that are keyword-only in every function. An option that is None counts as not given."""

    revision: Annotated[str | None, Flag(str, "Commit, branch or tag of a model on the Hugging Face Hub.")]
    base: Annotated["Source | BaseName | None", Flag(str, "Base model of a LoRA adapter, if not the one it names.")]
    tokenizer: Annotated["Source | Tokenizer | None", Flag(str, "Use the tokenizer of this file, folder or Hub id.")]
    context: Annotated[int | None, Flag(int, "Context length in tokens. It also selects LongRoPE's scaling factors.")]
    gpu_layers: Annotated[int | None, Flag(int, "Number of layers to put on GPUs, as in llama.cpp. -1 means all.")]
    fused: Annotated[bool | None, Flag(bool, "Decode with compiled CPU kernels. The default if packed.", "decoding")]
    cuda_graph: Annotated[bool, Flag(bool, "Decode with a CUDA graph and a static KV cache.", "decoding")]
    compile: Annotated[bool, Flag(bool, "Decode with torch.compile on each block, and a static KV cache.", "decoding")]
    encoder: Annotated[bool, Flag(bool, "Load a speech model's encoder (the default), or only its decoder.", "replay")]


class LoadOptions(KeywordOptions, total=False):
    device: Annotated["Devices", Flag(str, "cpu (the default), cuda, cuda:N, auto, or a map: 'cuda,*.experts=cpu'.")]
    dtype: Annotated["DType", Flag(str, "float32 (the default), bfloat16, float16 or float64.")]
    packed: Annotated[bool, Flag(bool, "Keep quantised weights quantised in memory: smaller, and decodes faster.")]
    task: Annotated[str | None, Flag(str, "Load the model for another task: embedding, rerank or text.")]


FLAGS: dict[str, Flag] = {name: hint.__metadata__[0] for name, hint in LoadOptions.__annotations__.items()}
