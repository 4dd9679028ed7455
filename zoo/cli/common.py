"""Arguments and output that several commands share."""

import json
import math
from typing import Annotated, Any

from typer import Argument, Option

import refzoo

Model = Annotated[str, Argument(help="A GGUF file, a folder, a hub id, or a hub id with :QUANT.")]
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


def task_of(source: str) -> Any:
    from refzoo.loaders.registry import architecture_of, read_checkpoint
    from refzoo.loaders.sources import open_source

    return architecture_of(read_checkpoint(open_source(source)).config).task


def load_for(
    task: str, source: str, device: str, dtype: str, packed: bool, tokenizer: str | None, cuda_graph: bool = False
) -> Any:
    """Refuses a model of another kind before its weights are read."""
    found = task_of(source)
    if found != task:
        raise refzoo.RefzooError(f"{source}: this is a {found} model; use `refzoo {COMMANDS[found]}`")
    return refzoo.load(source, device, dtype, packed, tokenizer=tokenizer, cuda_graph=cuda_graph)


def to_json(value: Any, indent: int | None = None) -> str:
    text = json.dumps(_finite(value), ensure_ascii=False, indent=indent, default=str)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes its JSON escape


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(as_json: bool, document: Any, text: object = None) -> None:
    print(to_json(document) if as_json else document if text is None else text, flush=True)
