"""The command that runs a speech model."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import refzoo

from .common import (
    Base,
    CudaGraph,
    Device,
    Dither,
    DType,
    Fused,
    GpuLayers,
    Json,
    Language,
    Model,
    Packed,
    Punctuation,
    Revision,
    Tokenizer,
    load_as,
)
from .printing import BAD_INPUT, print_error, to_json

SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
# Under these endings a line of text is code, settings or data, and not a transcript.
OTHER_SUFFIXES = frozenset(
    """
    .bat .c .cfg .conf .cpp .css .csv .cu .env .go .h .html .ini .ipynb .java .jinja .js .json .jsonl .key .lock .pem
    .pub .py .rs .sh .sha256 .sql .srt .toml .ts .tsv .vtt .xml .yaml .yml
    """.split()  # noqa: SIM905
)
_SUBTITLES = re.compile(r"WEBVTT\b|1\r?\n\d+:\d\d:\d\d,\d{3} --> ")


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
    revision: Revision = None,
    base: Base = None,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
    dtype: DType = "float32",
    packed: Packed = False,
    fused: Fused = None,
    tokenizer: Tokenizer = None,
    cuda_graph: CudaGraph = False,
    as_json: Json = False,
) -> None:
    """Transcribe recordings of any length."""
    from refzoo.loaders.containers.atomic import replacing_file
    from refzoo.loaders.containers.user_paths import user_path
    from refzoo.ops.errors import require

    is_one = len(audio) == 1
    form = _choose_format(form, output, as_json)
    require(output or is_one or form in ("text", "json"), "subtitles of several recordings need -o FOLDER")
    require(not is_one or user_path(audio[0]).exists(), f"{audio[0]}: no such file")
    targets = _targets(audio, output, SUFFIXES[form]) if output else {}
    loaded = load_as(
        refzoo.SpeechModel,
        model,
        revision=revision,
        base=base,
        device=device,
        gpu_layers=gpu_layers,
        dtype=dtype,
        packed=packed,
        fused=fused,
        tokenizer=tokenizer,
        cuda_graph=cuda_graph,
    )
    code = loaded.language_code(language)

    def transcribe_batch(paths: list[Path]) -> list["refzoo.Transcript"]:
        return loaded.transcribe(
            paths, code, punctuation, max_new_tokens=max_new_tokens, batch_size=batch_size, dither=dither
        )

    documents: list[dict[str, object]] = []
    for path, result in zip(audio, _transcripts(transcribe_batch, audio, batch_size), strict=True):
        if isinstance(result, refzoo.RefzooError):
            print_error(result)
            documents.append({"audio": path, "error": str(result)})
            continue
        documents.append(_document(path, result))
        text = _formatted(path, result, form)
        if output:
            with replacing_file(targets[path]) as file:
                file.write_text(text, encoding="utf-8")
        elif form != "json":
            print(text if is_one else f"{path}: {text}", end="")
    if as_json or (form == "json" and not output):
        print(to_json(documents[0] if is_one else documents))
    if any("error" in document for document in documents):
        raise Exit(BAD_INPUT)


def _choose_format(asked: str | None, output: str | None, as_json: bool) -> str:
    if as_json and not output:
        return "json"
    if not asked:
        by_suffix = {suffix: form for form, suffix in SUFFIXES.items()}
        return by_suffix.get(Path(output or "").suffix.lower(), "text")
    if asked.lower() not in SUFFIXES:
        raise refzoo.RefzooError(f"--format must be one of {', '.join(SUFFIXES)}, not {asked}")
    return asked.lower()


def _document(audio: Path, transcript: "refzoo.Transcript") -> dict[str, object]:
    return {"audio": audio} | asdict(transcript)


def _formatted(audio: Path, transcript: "refzoo.Transcript", form: str) -> str:
    if form == "srt":
        return transcript.srt()
    if form == "vtt":
        return transcript.vtt()
    if form == "json":
        return to_json(_document(audio, transcript)) + "\n"
    return transcript.text + "\n"


def _targets(recordings: list[Path], output: str, suffix: str) -> dict[Path, Path]:
    """The file to write for each recording."""
    from refzoo.loaders.containers.user_paths import require_replaceable, user_path
    from refzoo.ops.errors import require

    place = user_path(output)
    if len(recordings) > 1 or output.endswith(("/", os.sep)) or place.is_dir():
        require(not place.is_file(), f"{output}: this is a file; -o needs a folder for several recordings")
        targets = {path: user_path(place / f"{path.stem}{suffix}") for path in recordings}
    else:
        targets = {recordings[0]: place}
    require(len(set(targets.values())) == len(recordings), "two recordings have the same name; transcribe them apart")
    for target in targets.values():
        require_replaceable(target, "a transcript", _is_transcript)
    return targets


def _is_transcript(path: Path) -> bool:
    """In any of the four formats. Plain text has no mark of its own, so it is known by being one line."""
    from refzoo.loaders.containers.json_files import MAX_BYTES, parse_json
    from refzoo.records import require_utf8

    if path.stat().st_size > MAX_BYTES:
        return False
    text = require_utf8(path.read_bytes().decode(errors="surrogateescape"))
    if _SUBTITLES.match(text):
        return True
    with suppress(refzoo.RefzooError):
        document = parse_json(text)
        if isinstance(document, dict | list):
            return all(key in document for key in ("audio", "text", "chunks"))
    is_one_line = text.endswith("\n") and text.count("\n") == 1
    return is_one_line and path.suffix.lower() not in OTHER_SUFFIXES


def _transcripts(
    transcribe_batch: Callable[[list[Path]], list["refzoo.Transcript"]], paths: list[Path], batch_size: int
) -> Iterator["refzoo.Transcript | refzoo.RefzooError"]:
    """A transcript or an error for each file, so that one bad file loses no other."""
    for start in range(0, len(paths), batch_size):
        batch = paths[start : start + batch_size]
        try:
            yield from transcribe_batch(batch)
        except refzoo.RefzooError as error:
            if len(batch) == 1:
                yield error
            else:
                yield from _transcripts(transcribe_batch, batch, batch_size=1)
