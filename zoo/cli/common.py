"""Arguments that several commands share, and opening a model for a command."""

from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, Option

import refzoo

if TYPE_CHECKING:
    from refzoo import model
    from refzoo.loaders.registry import Task

Wrapper = TypeVar("Wrapper", bound="model.Model")

Model = Annotated[str, Argument(help="A GGUF file, a folder, a hub id, or a hub id with :QUANT.")]
Revision = Annotated[str | None, Option(help="A commit, a branch or a tag of a model on the hub.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
DType = Annotated[str, Option(help="float32, bfloat16, float16 or float64.")]
Packed = Annotated[bool, Option("--packed", help="Keep the weights in their blocks: less memory, faster decoding.")]
Tokenizer = Annotated[str | None, Option(help="Take the tokenizer from this file, folder or hub id.")]
CudaGraph = Annotated[bool, Option("--cuda-graph", help="Decode as a CUDA graph. Not yet run on a GPU.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Quant = Annotated[str | None, Option(help="f32, f16 or bf16; for a GGUF also q8_0, q5_1, q5_0, q4_1 or q4_0.")]
Language = Annotated[str, Option(help="The spoken language, such as en or de.")]
Punctuation = Annotated[bool, Option(help="Ask for punctuation and capitals.")]
Dither = Annotated[bool, Option(help="Add the front end's seeded noise, as transformers does.")]

COMMANDS = {"text": "generate", "decision": "decide", "speech": "transcribe"}


def task_of(source: str, revision: str | None) -> "Task":
    from refzoo.loaders.registry import architecture_of

    return architecture_of(refzoo.load_config(source, revision=revision)).task


def load_as(
    wrapper: type[Wrapper],
    source: str,
    *,
    revision: str | None,
    device: str,
    dtype: str,
    packed: bool,
    tokenizer: str | None,
    cuda_graph: bool = False,
) -> Wrapper:
    """Refuses a model of another kind before its weights are read."""
    task = task_of(source, revision)
    if task != wrapper.task:
        raise refzoo.RefzooError(f"{source}: this is a {task} model; use `refzoo {COMMANDS[task]}`")
    loaded = refzoo.load(source, device, dtype, packed, tokenizer=tokenizer, cuda_graph=cuda_graph, revision=revision)
    assert isinstance(loaded, wrapper)
    return loaded
