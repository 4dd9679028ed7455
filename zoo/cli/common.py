"""Arguments that several commands share, and opening a model for a command."""

from typing import TYPE_CHECKING, Annotated, TypeVar, Unpack

from typer import Argument, Option

import refzoo

if TYPE_CHECKING:
    from refzoo.loaders.checkpoint import BaseName
    from refzoo.loaders.containers.sources import Source
    from refzoo.loading import LoadedModel, LoadOptions

Wrapper = TypeVar("Wrapper", bound="LoadedModel")

Model = Annotated[str, Argument(help="A GGUF file, a folder, a hub id, or a hub id with :QUANT.")]
Revision = Annotated[str | None, Option(help="A commit, a branch or a tag of a model on the hub.")]
Base = Annotated[str | None, Option(help="Where MODEL is an adapter: its base, in place of the one that it names.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
DType = Annotated[str, Option(help="float32, bfloat16, float16 or float64.")]
Packed = Annotated[bool, Option("--packed", help="Keep the weights in their blocks: less memory, faster decoding.")]
Fused = Annotated[bool | None, Option(help="Decode in compiled code, on the CPU. By default, with --packed.")]
Tokenizer = Annotated[str | None, Option(help="Take the tokenizer from this file, folder or hub id.")]
CudaGraph = Annotated[bool, Option("--cuda-graph", help="Decode as a CUDA graph. Not yet run on a GPU.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Quant = Annotated[str | None, Option(help="f32, f16 or bf16; for a GGUF also q8_0, q5_1, q5_0, q4_1 or q4_0.")]
Language = Annotated[str, Option(help="The spoken language, such as en or de.")]
Punctuation = Annotated[bool, Option(help="Ask for punctuation and capitals.")]
Dither = Annotated[bool, Option(help="Add the front end's seeded noise, as transformers does.")]


def wrapper_of(source: str, revision: str | None, base: "Source | BaseName | None") -> "type[LoadedModel]":
    """The class that `refzoo.load` would give. No weights are read."""
    from refzoo.loaders.registry import architecture_of
    from refzoo.loading import WRAPPERS

    config = refzoo.load_config(source, revision=revision, base=base)
    return WRAPPERS[architecture_of(config).task]


def load_as(wrapper: type[Wrapper], source: str, cuda_graph: bool = False, **options: "Unpack[LoadOptions]") -> Wrapper:
    """Refuses a model of another kind before its weights are read."""
    found = wrapper_of(source, options.get("revision"), options.get("base"))
    if found is not wrapper:
        raise refzoo.RefzooError(f"{source}: this is a {found.task} model; use `refzoo {found.command}`")
    loaded = refzoo.load(source, cuda_graph=cuda_graph, **options)
    assert isinstance(loaded, wrapper)
    return loaded
