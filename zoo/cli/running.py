"""Commands that run a model."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import refzoo

from .common import (
    CudaGraph,
    Device,
    Dither,
    DType,
    Json,
    Language,
    Model,
    Packed,
    Punctuation,
    Tokenizer,
    load_for,
    show,
    to_json,
)

FORMATS = {"text": "txt", "json": "json", "srt": "srt", "vtt": "vtt"}


def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="The text, or - for standard input.")],
    chat: Annotated[bool, Option("--chat", help="Send it as a user's message, under the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system prompt. Implies --chat.")] = None,
    thinking: Annotated[
        bool | None, Option(help="Qwen3's enable_thinking. Qwen advises sampling while it is on.")
    ] = None,
    option: Annotated[list[str] | None, Option(help="Another template option, as NAME=JSON.")] = None,
    max_new_tokens: int = 256,
    temperature: Annotated[float | None, Option(help="Sample. Without this, --top-k or --top-p: greedy.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="Stop before this text. May be repeated.")] = None,
    device: Device = "cpu",
    dtype: DType = "float32",
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    cuda_graph: CudaGraph = False,
    as_json: Json = False,
) -> None:
    """Continue a text, or answer a chat message."""
    from refzoo.records import text_lines

    template = {key: value for key, value in (("system", system), ("enable_thinking", thinking)) if value is not None}
    template |= dict(map(_template_option, option or ()))
    decoding = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "stop": stop}
    text = "".join(text_lines(Path("-"))) if prompt == "-" else prompt
    loaded = load_for("text", model, device, dtype, packed, tokenizer, cuda_graph)
    stream = loaded.stream(text, max_new_tokens, chat or bool(template), **template | decoding)
    for piece in stream:
        print("" if as_json else piece, end="", flush=True)
    show(as_json, asdict(stream.generation), "")
    if not as_json and stream.generation.stop_reason in ("max_new_tokens", "context"):
        print(f"(stopped by {stream.generation.stop_reason})", file=sys.stderr)


def _template_option(text: str) -> tuple[str, Any]:
    from refzoo.language import Options

    name, _, value = text.partition("=")
    if name in (*vars(Options()), "chat", "messages", "prompt", "self"):
        raise refzoo.RefzooError(f"--option {text}: {name} is not a template option; see --help for its own flag")
    try:
        return name, json.loads(value)
    except ValueError:
        raise refzoo.RefzooError(f"--option {text}: write NAME=JSON, such as flag=true or 'name=\"text\"'") from None


def decide(
    model: Model,
    request_file: Annotated[
        Path, Argument(help="One request, a list of them, or JSON Lines; - for standard input.")
    ] = Path("-"),
    device: Device = "cpu",
    dtype: DType = "float32",
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
) -> None:
    """Answer System One requests. JSON Lines in gives JSON Lines out."""
    from refzoo.ops.errors import require
    from refzoo.records import read_records

    require(str(request_file) == "-" or request_file.exists(), f"{request_file}: no such file")
    unit, records = read_records(request_file)
    loaded, bad, held = load_for("decision", model, device, dtype, packed, tokenizer), False, []
    for response in _responses(loaded, records, request_file, unit):
        bad |= "error" in response
        if unit == "line":
            show(True, response)
        else:
            held.append(response)
    if unit == "item" or (held and not bad):
        print(to_json(held if unit else held[0], None if as_json or not sys.stdout.isatty() else 2))
    raise Exit(2 if bad else 0)


def _responses(model: Any, records: Iterator[Any], path: Path, unit: str) -> Iterator[dict[str, Any]]:
    """A response or an error for each record."""
    from refzoo.batching import groups
    from refzoo.decision import WINDOW
    from refzoo.loaders.progress import progress
    from refzoo.questions import parse_request

    for window in groups(progress("Deciding", "requests", records), lambda window: len(window) <= WINDOW):
        errors = {}
        for number, value in window:
            try:
                if isinstance(value, refzoo.RefzooError):
                    raise value
                parse_request(value)
            except refzoo.RefzooError as error:
                errors[number] = {"error": f"{path}{f', {unit} {number}' * bool(unit)}: {error}", unit: number}
                print(f"error: {errors[number]['error']}", file=sys.stderr)
        responses = iter(model.system_one_batch([value for number, value in window if number not in errors]))
        yield from (errors.get(number) or next(responses) for number, _ in window)


def transcribe(
    model: Model,
    audio: Annotated[list[Path], Argument(help="Audio or video files.")],
    language: Language = "en",
    punctuation: Punctuation = True,
    form: Annotated[str | None, Option("--format", help="text, json, srt or vtt. By default, as -o ends.")] = None,
    output: Annotated[str | None, Option("-o", "--output", help="A file; for several recordings, a folder.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="For each chunk. By default, all there is room for.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Chunks decoded together.")] = 4,
    dither: Dither = True,
    device: Device = "cpu",
    dtype: DType = "float32",
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    cuda_graph: CudaGraph = False,
    as_json: Json = False,
) -> None:
    """Transcribe recordings of any length."""
    from refzoo.loaders.atomic import replacing_file
    from refzoo.ops.errors import require

    by_suffix = {f".{suffix}": name for name, suffix in FORMATS.items()}.get(Path(output or "").suffix.lower(), "text")
    form = "json" if as_json and not output else (form or by_suffix).lower()
    require(form in FORMATS, f"--format must be one of {', '.join(FORMATS)}, not {form}")
    require(output or len(audio) == 1 or form in ("text", "json"), "subtitles of several recordings need -o FOLDER")
    require(len(audio) > 1 or audio[0].exists(), f"{audio[0]}: no such file")
    targets = _targets(audio, output, FORMATS[form]) if output else [None] * len(audio)
    loaded = load_for("speech", model, device, dtype, packed, tokenizer, cuda_graph)
    options = {"language": loaded.language_code(language), "punctuation": punctuation, "dither": dither}
    options |= {"max_new_tokens": max_new_tokens, "batch_size": batch_size}

    documents = []
    for path, target, result in zip(audio, targets, _transcripts(loaded, audio, options), strict=True):
        if isinstance(result, refzoo.RefzooError):
            print(f"error: {result}", file=sys.stderr)
            documents.append({"audio": path, "error": str(result)})
            continue
        documents.append({"audio": path} | asdict(result))
        text = {
            "text": result.text + "\n",
            "json": to_json(documents[-1]) + "\n",
            "srt": result.srt(),
            "vtt": result.vtt(),
        }[form]
        if target:
            with replacing_file(target) as file:
                file.write_text(text, encoding="utf-8")
        elif form != "json":
            print(f"{path}: " * (len(audio) > 1) + text, end="", flush=True)
    if as_json or (form == "json" and not output):
        show(True, documents if len(audio) > 1 else documents[0])
    raise Exit(2 if any("error" in document for document in documents) else 0)


def _targets(recordings: list[Path], output: str, suffix: str) -> list[Any]:
    from refzoo.ops.errors import blame, require

    into_folder = len(recordings) > 1 or output.endswith(("/", os.sep)) or os.path.isdir(output)
    require(
        not (into_folder and os.path.isfile(output)),
        f"{output}: this is a file; -o needs a folder for several recordings",
    )
    targets = [Path(output, f"{path.stem}.{suffix}") if into_folder else Path(output) for path in recordings]
    require(len(set(targets)) == len(targets), "two recordings have the same name; transcribe them apart")
    for target in filter(Path.is_file, targets):
        with blame(target), target.open("rb") as file:
            require(b"\0" not in file.read(4096), "-o would overwrite this, which is not a transcript")
    return targets


def _transcripts(model: Any, paths: list[Path], options: dict[str, Any]) -> Iterator[Any]:
    """A transcript or an error for each file, so that one bad file loses no other."""
    size = options["batch_size"]
    for batch in (paths[start : start + size] for start in range(0, len(paths), size)):
        try:
            yield from model.transcribe(batch, **options)
        except refzoo.RefzooError as error:
            yield from [error] if len(batch) == 1 else (next(_transcripts(model, [path], options)) for path in batch)
