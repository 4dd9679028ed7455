"""Commands for checking a port."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import refzoo

from .common import (
    Base,
    Context,
    Device,
    Dither,
    GpuLayers,
    Json,
    Language,
    Model,
    Packed,
    Punctuation,
    Revision,
    Task,
    Tokenizer,
)
from .pooling import Dimensions, Instruction, PromptName
from .printing import COMPARISON_FAILED, print_remark, show, show_written

GoldenFile = Annotated[Path, Argument(metavar="GOLDEN", help="A file from `refzoo golden`.")]
OtherModel = Annotated[str | None, Option(help="The golden's model, if it is no longer where the golden says.")]
OtherRevision = Annotated[str | None, Option(help="That model's commit on the hub. By default, the recorded one.")]
OtherBase = Annotated[
    str | None, Option(help="Where that model is an adapter: its base. By default, the recorded one.")
]


Arithmetic = Annotated[str | None, Option(help="The port's: float32, float16, bfloat16, ggml or int8.")]
CacheType = Annotated[str | None, Option(help="The port's cache: float16, bfloat16, q8_0, int8, fp8 or q4_0.")]
Tolerance = Annotated[
    list[str] | None, Option(metavar="PATTERN=LIMIT", help="A limit of your own, as 'lm_head=1e-4'. May be repeated.")
]
Explain = Annotated[bool, Option(help="Search for the cause of a failure.")]
Encoder = Annotated[bool, Option(help="With --no-encoder, a speech model's decoder runs alone.")]


def parse_ids(text: str | None, flag: str) -> list[int] | None:
    """Whole numbers between commas or spaces, with or without brackets."""
    if text is None:
        return None
    words = re.findall(r"[^\s,;]+", text.strip().strip("[]()"))
    if not all(re.fullmatch(r"[0-9]{1,10}", word) for word in words):
        raise refzoo.RefzooError(f"{flag} takes token ids, as '1,2,3', not {text!r:.60}")
    return [int(word) for word in words]


def parse_tolerances(entries: list[str] | None) -> dict[str, float] | None:
    """A limit with no pattern is for every tensor."""
    limits = {}
    for entry in entries or ():
        pattern, _, limit = entry.rpartition("=")
        try:
            limits[pattern.strip() or "**"] = float(limit)
        except ValueError:
            raise refzoo.RefzooError(f"--tolerance takes PATTERN=LIMIT, as 'lm_head=1e-4', not {entry!r}") from None
    return limits or None


def golden(
    model: Model,
    output: Annotated[Path, Option("-o", "--output", help="The safetensors file to write.")],
    prompt: Annotated[str | None, Option(help="For a language model, an embedder or a classifier.")] = None,
    prompt_ids: Annotated[
        str | None, Option("--prompt-ids", "--ids", help="In place of --prompt: token ids, as '1,2,3'.")
    ] = None,
    query: Annotated[str | None, Option(help="For a reranker.")] = None,
    document: Annotated[str | None, Option(help="For a reranker.")] = None,
    request: Annotated[Path | None, Option(help="For a decision model: a file with one request.")] = None,
    audio: Annotated[Path | None, Option(help="For a speech model: a clip of up to 35 s.")] = None,
    encoder_states: Annotated[
        Path | None, Option(help="In place of --audio: a .npy file of the states that the decoder attends to.")
    ] = None,
    encoder: Encoder = True,
    chat: Annotated[bool, Option("--chat", help="Put the prompt under the chat template.")] = False,
    steps: Annotated[int, Option(help="Cached steps after the prompt.")] = 4,
    step_ids: Annotated[str | None, Option(help="Feed the steps these ids, in place of the greedy tokens.")] = None,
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
    gpu_layers: GpuLayers = None,
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
) -> None:
    """Record every module's output for one input."""
    from refzoo.goldens.stored_golden import read_golden
    from refzoo.loaders.memory import human_size

    if prompt is not None and prompt_ids is not None:
        raise refzoo.RefzooError("give --prompt or --prompt-ids, not both")
    path = refzoo.golden(
        model,
        output,
        prompt=parse_ids(prompt_ids, "--prompt-ids") if prompt is None else prompt,
        step_ids=parse_ids(step_ids, "--step-ids"),
        encoder_states=encoder_states,
        encoder=encoder,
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
        gpu_layers=gpu_layers,
        packed=packed,
        tokenizer=tokenizer,
    )
    size = path.stat().st_size
    shares = read_golden(path).float16_shares()
    fullest = max(shares, key=shares.__getitem__)
    text = f"wrote {path} ({human_size(size)})\nnearest to overflowing float16: {fullest}, at {shares[fullest]:.2%}"
    show(as_json, {"path": path, "bytes": size, "float16_shares": shares}, text)


def compare(
    golden_file: GoldenFile,
    candidate: Annotated[Path, Argument(help="The port's tensors, a server's reply, or a GGUF for llama.cpp to run.")],
    model: OtherModel = None,
    revision: OtherRevision = None,
    base: OtherBase = None,
    arithmetic: Arithmetic = None,
    cache_type: CacheType = None,
    require: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Fail without the tensors that match. May be repeated.")
    ] = None,
    require_replay: Annotated[bool, Option("--require-replay", help="Fail if there is no model to replay.")] = False,
    tolerance: Tolerance = None,
    names: Annotated[Path | None, Option(help="A JSON file that maps the port's names to the golden's.")] = None,
    explain: Explain = True,
    encoder: Encoder = True,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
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
        cache_type=cache_type,
        require=require,
        require_replay=require_replay,
        tolerance=parse_tolerances(tolerance),
        names=names,
        explain=explain,
        on_verdict=print_remark if as_json else lambda verdict: show(False, verdict),
        encoder=encoder,
        revision=revision,
        base=base,
        device=device,
        gpu_layers=gpu_layers,
        packed=packed,
        tokenizer=tokenizer,
    )
    show(as_json, report, report.details())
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
