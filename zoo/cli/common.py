"""Arguments that several commands share, and opening a model for a command."""

from typing import TYPE_CHECKING, Annotated, TypeVar, Unpack

from typer import Argument, Option

import refzoo

from .printing import print_warning

if TYPE_CHECKING:
    from refzoo.loading import LoadedModel, LoadOptions

Wrapper = TypeVar("Wrapper", bound="LoadedModel")

Model = Annotated[str, Argument(help="A GGUF file, a folder, a hub id, or a hub id with :QUANT.")]
Revision = Annotated[str | None, Option(help="A commit, a branch or a tag of a model on the hub.")]
Base = Annotated[str | None, Option(help="Where MODEL is an adapter: its base, in place of the one that it names.")]
Context = Annotated[int | None, Option(help="The longest sequence. With LongRoPE it chooses the factors.")]
Task = Annotated[str | None, Option(help="Open the file as another kind: embedding, rerank or text.")]
DEVICES = "cpu, cuda or cuda:N; auto, to fill the GPUs; or a map, such as 'cuda,*.experts=cpu'."
Device = Annotated[str, Option(help=DEVICES)]
GpuLayers = Annotated[int | None, Option(help="Put so many of the last layers on GPUs, as llama.cpp does. -1 is all.")]
DType = Annotated[str, Option(help="float32, bfloat16, float16 or float64.")]
Packed = Annotated[bool, Option("--packed", help="Keep the weights in their blocks: less memory, faster decoding.")]
Fused = Annotated[bool | None, Option(help="Decode in compiled code, on the CPU. By default, with --packed.")]
Tokenizer = Annotated[str | None, Option(help="Take the tokenizer from this file, folder or hub id.")]
CudaGraph = Annotated[bool, Option("--cuda-graph", help="Decode as a CUDA graph. Not yet run on a GPU.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Quant = Annotated[
    str | None,
    Option(
        help="f32, f16 or bf16; for a GGUF also q8_0, q5_1, q5_0, q4_1 or q4_0, "
        "and with the extra 'llama' the K and I types, such as q4_k_m, q6_k or iq4_xs."
    ),
]
Language = Annotated[str, Option(help="The spoken language, such as en or de.")]
Punctuation = Annotated[bool, Option(help="Ask for punctuation and capitals.")]
Dither = Annotated[bool, Option(help="Add the front end's seeded noise, as transformers does.")]


def load_as(wrapper: type[Wrapper], source: str, cuda_graph: bool = False, **options: "Unpack[LoadOptions]") -> Wrapper:
    """Refuses a model of another kind before its weights are read."""
    from refzoo.loaders.registry import architecture_for, architecture_of
    from refzoo.loading import WRAPPERS, config_of

    config = config_of(source, options.get("revision"), options.get("base"), options.get("task"))
    found = WRAPPERS[architecture_of(config).task]
    cause = f"{source}: this is {'an' if found.task[0] in 'aeiou' else 'a'} {found.task} model"
    can_be_opened = found.task in architecture_for(wrapper.task).also_reads
    if can_be_opened and wrapper is refzoo.LanguageModel:
        print_warning(f"{cause}, which `refzoo {found.command}` runs; here it is used as a language model")
        options["task"] = wrapper.task
    elif found is not wrapper:
        other_way = f", or add --task {wrapper.task} if it is one for that" if can_be_opened else ""
        raise refzoo.RefzooError(f"{cause}; use `refzoo {found.command}`{other_way}")
    loaded = refzoo.load(source, cuda_graph=cuda_graph, **options)
    assert isinstance(loaded, wrapper)
    return loaded
