"""Commands for checking a port."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import refzoo

from .common import Base, Context, Device, Dither, Json, Language, Model, Packed, Punctuation, Revision, Task, Tokenizer
from .pooling import Dimensions, Instruction, PromptName
from .printing import COMPARISON_FAILED, show, show_written

GoldenFile = Annotated[Path, Argument(metavar="GOLDEN", help="A file from `refzoo golden`.")]
OtherModel = Annotated[str | None, Option(help="The golden's model, if it is no longer where the golden says.")]
OtherRevision = Annotated[str | None, Option(help="That model's commit on the hub. By default, the recorded one.")]
OtherBase = Annotated[
    str | None, Option(help="Where that model is an adapter: its base. By default, the recorded one.")
]


def golden(
    model: Model,
    output: Annotated[Path, Option("-o", "--output", help="The safetensors file to write.")],
    prompt: Annotated[str | None, Option(help="For a language model, an embedder or a classifier.")] = None,
    query: Annotated[str | None, Option(help="For a reranker.")] = None,
    document: Annotated[str | None, Option(help="For a reranker.")] = None,
    request: Annotated[Path | None, Option(help="For a decision model: a file with one request.")] = None,
    audio: Annotated[Path | None, Option(help="For a speech model: a clip of up to 35 s.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt under the chat template.")] = False,
    steps: Annotated[int, Option(help="Cached steps after the prompt.")] = 4,
    only: Annotated[
        list[str] | None, Option(help="Keep the modules that match, such as 'model.layers.*'. May be repeated.")
    ] = None,
    dtype: Annotated[str, Option(help="float32 or float64.")] = "float32",
    instruction: Instruction = None,
    prompt_name: PromptName = None,
    dimensions: Dimensions = None,
    language: Language = "en",
    punctuation: Punctuation = True,
    dither: Dither = True,
    revision: Revision = None,
    base: Base = None,
    context: Context = None,
    task: Task = None,
    device: Device = "cpu",
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
) -> None:
    """Record every module's output for one input."""
    from refzoo.loaders.memory import human_size

    path = refzoo.golden(
        model,
        output,
        prompt=prompt,
        request=request,
        audio=audio,
        query=query,
        document=document,
        instruction=instruction,
        prompt_name=prompt_name,
        dimensions=dimensions,
        steps=steps,
        patterns=only,
        dtype=dtype,
        chat=chat,
        language=language,
        punctuation=punctuation,
        dither=dither,
        context=context,
        task=task,
        revision=revision,
        base=base,
        device=device,
        packed=packed,
        tokenizer=tokenizer,
    )
    size = path.stat().st_size
    show(as_json, {"path": path, "bytes": size}, f"wrote {path} ({human_size(size)})")


def compare(
    golden_file: GoldenFile,
    candidate: Annotated[Path, Argument(help="The port's tensors, or a GGUF for llama.cpp to run.")],
    model: OtherModel = None,
    revision: OtherRevision = None,
    base: OtherBase = None,
    arithmetic: Annotated[str | None, Option(help="The port's: float32, float16, bfloat16 or ggml.")] = None,
    device: Device = "cpu",
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
) -> None:
    """Find the first tensor that a port gets wrong, and the likely cause."""
    report = refzoo.compare(
        golden_file,
        candidate,
        model,
        arithmetic,
        revision=revision,
        base=base,
        device=device,
        packed=packed,
        tokenizer=tokenizer,
    )
    show(as_json, report)
    if not report.passed:
        raise Exit(COMPARISON_FAILED)


def export(
    golden_file: GoldenFile,
    out: Annotated[Path, Argument(help="A GGUF for a text golden, a folder for a speech golden.")],
    model: OtherModel = None,
    revision: OtherRevision = None,
    base: OtherBase = None,
    as_json: Json = False,
) -> None:
    """Write a golden for `llama-results --check`, or as a transcribe.cpp dump."""
    path = refzoo.export_golden(golden_file, out, model, revision=revision, base=base)
    show_written(as_json, path)


def vectors(
    out: Annotated[Path, Argument(help="The safetensors file to write.")], seed: int = 0, as_json: Json = False
) -> None:
    """Write test vectors for RoPE, the norms, attention and each block format."""
    path = refzoo.op_vectors(out, seed)
    show_written(as_json, path)
