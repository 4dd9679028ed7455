"""A case's requests: as `golden` takes them, and as a port reads them."""

import random
import wave
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from refzoo.goldens.record.stored_golden import Golden
from refzoo.loaders.registry import Task
from refzoo.model import AnyModel
from refzoo.ops.log_mel import HOP, SAMPLE_RATE
from refzoo.text.language import LanguageModel
from refzoo.tiny_tokenizers import COMMON_WORDS

from .cases import Request
from .extremes import ZERO_TOKEN

Arguments = dict[str, Any]  # for `golden`
QUESTIONS = (
    {"type": "choice", "instructions": "What is it?", "criteria": {"this": "This one", "that": None, "other": "Not"}},
    {"type": "noul", "instructions": "Is it?"},
    {"type": "score", "instructions": "What is it at?", "criteria": ["Not", "On", "At"]},
)


def _ids(count: int, model: AnyModel, generator: random.Random) -> list[int]:
    return [generator.randrange(len(model.tokenizer)) for _ in range(count)]


def _words(count: int, generator: random.Random) -> str:
    return " ".join(generator.choices(COMMON_WORDS.split(), k=count))


def _for_text(request: Request, model: AnyModel, generator: random.Random, clip: Path) -> Arguments:
    prompt = _ids(request.tokens, model, generator)
    if len(prompt) > ZERO_TOKEN:
        prompt[ZERO_TOKEN] = ZERO_TOKEN
    ids = prompt + _ids(request.steps, model, generator)
    if request.has_high_ids:
        assert isinstance(model, LanguageModel)
        ids = [model.config.vocab_size - 1 - token for token in ids]
    return {"prompt": ids[: request.tokens], "step_ids": ids[request.tokens :]}


def with_shared_ids(arguments: Arguments, request: Request, model: AnyModel, text_seed: str) -> Arguments:
    """All requests of a case have one `text_seed`, and so take their shared ids from one text."""
    if not request.shared:
        return arguments
    text = _ids(max(part.stop for part in request.shared), model, random.Random(text_seed))
    ids = [text[place] for part in request.shared for place in part]
    ids += (arguments["prompt"] + arguments["step_ids"])[len(ids) :]
    return {"prompt": ids[: request.tokens], "step_ids": ids[request.tokens :]}


def rounds_of(
    request: Request, step_ids: list[int], model: AnyModel, generator: random.Random, text_seed: str
) -> list[object]:
    """The steps in groups, each followed by the tokens that are then rejected."""
    steps = iter(step_ids)
    text = _ids(request.drafts.stop, model, random.Random(text_seed))
    others = _ids(sum(rejected for _, rejected in request.rounds), model, generator)
    drafts = iter(text[request.drafts.start :] + others)
    return [
        {"ids": [*islice(steps, kept), *islice(drafts, rejected)], "accepted": kept}
        for kept, rejected in request.rounds
    ]


def _for_pooling(request: Request, model: AnyModel, generator: random.Random, clip: Path) -> Arguments:
    return {"prompt": _words(request.tokens, generator)}


def _for_reranking(request: Request, model: AnyModel, generator: random.Random, clip: Path) -> Arguments:
    return {"query": _words(3, generator), "document": _words(request.tokens, generator)}


def _for_a_decision(request: Request, model: AnyModel, generator: random.Random, clip: Path) -> Arguments:
    question = QUESTIONS[request.tokens % len(QUESTIONS)]
    return {"request": {"state": _words(request.tokens, generator), "questions": {"question": question}}}


def _for_speech(request: Request, model: AnyModel, generator: random.Random, clip: Path) -> Arguments:
    """Noise whose loudness varies, so that the frames differ."""
    count = request.frames * HOP + generator.randrange(HOP)
    noise = np.array([generator.gauss(0, 3000) for _ in range(count)]) * (1.1 + np.sin(np.arange(count) / 700))
    with wave.open(str(clip), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, count, "NONE", ""))
        file.writeframes(noise.clip(-32767, 32767).astype("<i2").tobytes())
    return {"audio": clip, "dither": False, "step_ids": _ids(request.steps, model, generator)}


GOLDEN_ARGUMENTS: dict[Task, Callable[[Request, AnyModel, random.Random, Path], Arguments]] = {
    "text": _for_text,
    "embedding": _for_pooling,
    "classification": _for_pooling,
    "rerank": _for_reranking,
    "decision": _for_a_decision,
    "speech": _for_speech,
}


def as_port_reads(golden: Golden, arguments: Arguments) -> dict[str, object]:
    """The request of a golden, for a case's input."""
    inputs = golden.about.inputs
    first = inputs.passes()[""]
    request: dict[str, object] = {"prompt_ids": list(first.ids), "step_ids": arguments.get("step_ids", [])}
    if first.option_rows:
        request |= {"option_rows": list(first.option_rows), "query_row": len(first.ids) - 1}
    if "request" in arguments:
        request["request"] = arguments["request"]
    if "audio" in arguments:
        request |= {"audio": arguments["audio"].name, "dither": False}
    return request


def with_ids(request: Request, model: AnyModel) -> dict[str, object]:
    """A text or a chat, with the ids that a port should make of it."""
    assert isinstance(model, LanguageModel)
    fields: dict[str, Any] = dict(request.fields)
    if "messages" in fields:
        return fields | {"prompt_ids": model.chat_ids(fields["messages"]), "step_ids": []}
    return fields | {"prompt_ids": model.prompt_ids(fields["text"]), "step_ids": []}
