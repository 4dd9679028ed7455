"""A golden's JSON, checked against itself and against the file's tensors. docs/goldens.md describes each field."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.ops.errors import blame, require

from ..decision.questions import parse_question, parse_request
from ..speech.audio import CHUNK, MIN_SAMPLES
from .arithmetic import ARITHMETICS
from .runs import RUNS, SAMPLES, split_key

LOGITS = {"text": "lm_head", "speech": "proj_out"}
ID_LIMIT = 2**31  # Ports hold a token's id in a signed 32-bit number.
FIGURE_LIMIT = 1e300
_ROW_FOR_EACH_TOKEN = re.compile(r"lm_head|proj_out|model\.(decoder\.)?layers\.\d+")


@dataclass(frozen=True)
class RecordedModel:
    source: str  # empty for a model that was made in memory
    architecture: str
    revision: str | None  # the commit of a model from the hub


@dataclass(frozen=True)
class Decoding:
    """A prompt and its cached steps. The last three lists have an item for each pass."""

    prompt_ids: list[int]
    token_ids: list[int]
    runners_up: list[int]
    leads: list[float]


@dataclass(frozen=True)
class GoldenMetadata:
    task: str
    model: RecordedModel
    inputs: dict[str, Any]  # as a `Run` takes them
    decoding: Decoding | None  # A decision has none.
    order: list[str]
    noise: dict[str, dict[str, float | None]]  # by arithmetic and key; None where that arithmetic overflows


def parse_metadata(about: Settings, stored: Mapping[str, Stored]) -> GoldenMetadata:
    task = about.get("task", str)
    about.expect({"task": tuple(RUNS), "dtype": ("float32", "float64")})
    _check_texts(about.section("versions"))
    order = _order(about, stored)
    inputs = about.section("inputs")
    if task == "speech":
        _check_clip(inputs, stored)
    else:
        require(SAMPLES not in stored, f"it has {SAMPLES}, which a {task} golden does not")
    if task == "decision":
        decoding = None
        tokens_by_pass = _question_passes(inputs)
    else:
        decoding = _decoding(inputs, stored.get(LOGITS[task]))
        tokens_by_pass = _decoding_passes(decoding)
    _check_passes(order, stored, tokens_by_pass)
    noise = {name: _noise(about.section("noise"), name, order) for name in ARITHMETICS}
    return GoldenMetadata(task, _model(about.section("model")), inputs.values, decoding, order, noise)


def _model(model: Settings) -> RecordedModel:
    model.get("sha256", str, "")
    _check_texts(model.section("files"))
    source = model.get("source", str)
    architecture = model.get("architecture", str)
    if "\0" in source:
        raise model.wrong("source", "a path or a hub id")
    if not (architecture.isascii() and architecture.isprintable()):
        raise model.wrong("architecture", "an architecture's name")
    return RecordedModel(source, architecture, model.get("revision", str, "") or None)


def _check_texts(section: Settings) -> None:
    for key in section.values:
        section.get(key, str)


def _order(about: Settings, stored: Mapping[str, Stored]) -> list[str]:
    order = about.texts("order")
    if not order or len(set(order)) < len(order):
        raise about.wrong("order", "a list of its tensors, each once")
    for key in order:
        require(key in stored, f"the tensor {key!r} is missing")
        require(stored[key].kind in ("F32", "F64") and stored[key].numel, f"{key!r} does not hold F32 or F64 values")
    return order


def _noise(noise: Settings, arithmetic: str, order: list[str]) -> dict[str, float | None]:
    errors = noise.get(arithmetic, list)
    if len(errors) != len(order) or not all(error is None or _is_figure(error) for error in errors):
        raise noise.wrong(arithmetic, f"a list of {len(order)} errors, each null or a number of 0 or more")
    return dict(zip(order, errors, strict=True))


def _is_figure(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < FIGURE_LIMIT


def _indices(section: Settings, key: str, below: int, count: int | None = None) -> list[int]:
    """A list of whole numbers. With no `count`, it may have any length but 0."""
    values = section.get(key, list)
    length_fits = bool(values) if count is None else len(values) == count
    if not length_fits or not all(type(value) is int and 0 <= value < below for value in values):
        raise section.wrong(key, f"a list of {count or 'one or more'} whole numbers from 0 to {below - 1}")
    return values


def _decoding(inputs: Settings, logits: Stored | None) -> Decoding:
    inputs.get("prompt", str, "")
    vocabulary = ID_LIMIT
    if logits is not None:
        require(len(logits.shape) == 2, f"{logits.name} must have the shape [tokens, vocabulary]")
        vocabulary = logits.shape[1]
    steps = inputs.get("steps", int)
    if steps < 0:
        raise inputs.wrong("steps", "0 or more")
    leads = inputs.get("leads", list)
    if len(leads) != steps + 1 or not all(map(_is_figure, leads)):
        raise inputs.wrong("leads", f"a list of {steps + 1} numbers of 0 or more")
    return Decoding(
        prompt_ids=_indices(inputs, "prompt_ids", vocabulary),
        token_ids=_indices(inputs, "token_ids", vocabulary, steps + 1),
        runners_up=_indices(inputs, "runners_up", vocabulary, steps + 1),
        leads=leads,
    )


def _decoding_passes(decoding: Decoding) -> dict[str, int]:
    """The number of tokens in each pass, by the prefix of its keys."""
    steps = len(decoding.token_ids) - 1
    return {"": len(decoding.prompt_ids)} | {f"step.{step}.": 1 for step in range(steps)}


def _question_passes(inputs: Settings) -> dict[str, int]:
    """The number of tokens in each question's row, by the prefix of its keys."""
    with blame("inputs.request"):
        request = parse_request(inputs.get("request", dict))
        questions = {key: parse_question(given) for key, given in request.questions.items()}
    rows = inputs.get("questions", list)
    if len(rows) != len(questions):
        raise inputs.wrong("questions", "a list with a row for each question of the request")
    tokens_by_pass = {}
    for number, (key, question) in enumerate(questions.items()):
        row = Settings(rows[number], f"inputs.questions.{number}.")
        if row.get("id", str) != key:
            raise row.wrong("id", repr(key))
        tokens = len(_indices(row, "ids", ID_LIMIT))
        _indices(row, "option_rows", tokens, len(question.options))
        if row.get("query_row", int) != tokens - 1:
            raise row.wrong("query_row", f"{tokens - 1}, the last token's place")
        tokens_by_pass[f"question.{number}." if number else ""] = tokens
    return tokens_by_pass


def _check_clip(inputs: Settings, stored: Mapping[str, Stored]) -> None:
    inputs.get("audio", str, "")
    inputs.get("language", str, "")
    inputs.expect({"punctuation": (True, False)})
    if inputs.raw("dither") not in (True, False):
        raise inputs.wrong("dither", "true or false")
    require(SAMPLES in stored, f"the tensor {SAMPLES} is missing")
    samples = stored[SAMPLES]
    is_clip = samples.kind in ("F32", "F64") and len(samples.shape) == 1 and MIN_SAMPLES <= samples.numel <= CHUNK
    require(is_clip, f"{SAMPLES} must be one row of {MIN_SAMPLES} to {CHUNK:,} F32 values")


def _check_passes(order: list[str], stored: Mapping[str, Stored], tokens_by_pass: Mapping[str, int]) -> None:
    for key in order:
        prefix, path = split_key(key)
        require(prefix in tokens_by_pass, f"{key!r} is of a pass that its inputs do not have")
        if _ROW_FOR_EACH_TOKEN.fullmatch(path):
            tokens = tokens_by_pass[prefix]
            require(stored[key].shape[:1] == (tokens,), f"{key} does not have a row for each of its {tokens} tokens")
