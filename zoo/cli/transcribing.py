"""The command that runs a speech model."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Exit, Option

import refzoo
from refzoo.load_options import LoadOptions

from .common import Dither, Json, Language, Model, Punctuation, load_as, loads
from .printing import BAD_INPUT, print_error, print_text, to_json

SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
# Under these endings a line of text is code, settings or data, and not a transcript.
OTHER_SUFFIXES = """
    .bat .c .cfg .conf .cpp .css .csv .cu .env .go .h .html .ini .ipynb .java .jinja .js .json .jsonl .key .lock .pem
    .pub .py .rs .sh .sha256 .sql .srt .toml .ts .tsv .vtt .xml .yaml .yml
    """.split()  # noqa: SIM905
# How subtitles start, and the whole of a transcript's JSON.
TRANSCRIPT = re.compile(rb'WEBVTT\b|1\r?\n\d+:\d\d:\d\d,\d{3} --> |\{"audio": .*"chunks": \[.*\}\s*\Z')
ONE_LINE = re.compile(rb"[^{\[\n\0][^\n\0]*\n\Z|\r?\n\Z")  # that is not JSON


@loads("decoding")
def transcribe(
    model: Model,
    audio: Annotated[list[Path], Argument(help="Audio or video files.")],
    language: Language = "en",
    punctuation: Punctuation = True,
    form: Annotated[
        str | None,
        Option("--format", help="Output format: text, json, srt or vtt. Default: from the extension of -o, else text."),
    ] = None,
    output: Annotated[
        str | None, Option("-o", "--output", help="File to write, or a folder if there are several recordings.")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(help="Token limit for each chunk of up to 35 seconds. Default: as many as the decoder allows."),
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Number of audio chunks in a batch.")] = 4,
    dither: Dither = True,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Transcribe recordings of any length."""
    from refzoo.loaders.containers.atomic import replacing_file
    from refzoo.loaders.containers.user_paths import user_path
    from refzoo.ops.errors import require

    is_one = len(audio) == 1
    by_suffix = {suffix: name for name, suffix in SUFFIXES.items()}
    form = (form or by_suffix.get(Path(output or "").suffix.lower(), "text")).lower()
    require(form in SUFFIXES, f"--format must be one of {', '.join(SUFFIXES)}, not {form}")
    if as_json and not output:
        form = "json"
    require(output or is_one or form in ("text", "json"), "subtitles of several recordings need -o FOLDER")
    require(not is_one or user_path(audio[0]).exists(), f"{audio[0]}: no such file")
    targets = _targets(audio, output, SUFFIXES[form]) if output else {}
    loaded = load_as(refzoo.SpeechModel, model, options)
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
        documents.append({"audio": path} | asdict(result))
        as_line = to_json(documents[-1]) if form == "json" else result.text
        text = {"srt": result.srt(), "vtt": result.vtt()}.get(form, as_line + "\n")
        if output:
            with replacing_file(targets[path]) as file:
                file.write_text(text, encoding="utf-8")
        elif form != "json":
            print_text(text if is_one else f"{path}: {text}", end="")
    if as_json or (form == "json" and not output):
        print_text(to_json(documents[0] if is_one else documents))
    if any("error" in document for document in documents):
        raise Exit(BAD_INPUT)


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
    """Plain text has no mark of its own, so it is known by being one line."""
    from refzoo.loaders.containers.json_files import MAX_BYTES

    with path.open("rb") as file:
        content = file.read(MAX_BYTES)
    return bool(TRANSCRIPT.match(content) or (path.suffix.lower() not in OTHER_SUFFIXES and ONE_LINE.match(content)))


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
