"""A user's program. `test_types.py` has mypy check it, and runs it."""

from dataclasses import dataclass
from pathlib import Path
from typing import assert_type

from torch import Tensor

import refzoo
from refzoo.models import CausalLM, CohereAsr, Decision2, DecoderConfig


@dataclass
class Turn:
    role: str
    content: str


def use_text(model: refzoo.LanguageModel) -> None:
    assert_type(model.module, CausalLM)
    assert_type(model.config, DecoderConfig)
    ids = assert_type(model.tokenizer.encode("It is"), list[int])
    assert_type(model.logits(ids), Tensor)

    assert_type(model.generate("It is", 2, temperature=0.5, stop=["."]).text, str)
    assert_type(model.generate(ids, 2).token_ids, list[int])
    assert_type(model.generate(["It is", "It was"], 2)[0].text, str)
    assert_type(model.generate([ids, ids], 2), list[refzoo.Generation])

    messages = [{"role": "user", "content": "Hi"}]
    assert_type(model.chat("Hi", 2, system="Be brief.").stop_reason, str)
    assert_type(model.chat(messages, 2).text, str)
    assert_type(model.chat([Turn("user", "Hi")], 2).text, str)
    assert_type(model.chat([messages, messages], 2)[0].text, str)
    assert_type(model.chat(["Hi", "Bye"], 2, system="Be brief"), list[refzoo.Generation])

    stream = model.stream("Hi", 2, chat=True, top_k=3)
    assert_type(list(stream), list[str])
    assert_type(stream.generation, refzoo.Generation | None)


def use_decision(model: refzoo.DecisionModel) -> None:
    assert_type(model.module, Decision2)
    assert_type(model.config.backbone.hidden_size, int)
    questions = {"team": {"type": "choice", "instructions": "Which team?", "criteria": {"a": None, "b": None}}}
    response = model.system_one({"ticket": "It broke."}, questions)
    assert_type(response.answers["team"]["choice"], str)
    assert_type(response.answers["team"]["probabilities"], dict[str, float])
    assert_type(response.usage["input_tokens"], int)
    assert_type(model.system_one_batch([{"state": "It broke.", "questions": questions}])[0].model, str)
    assert_type(model.rows("It broke.", questions)["team"].option_rows, list[int])


def use_speech(model: refzoo.SpeechModel, recording: Path) -> None:
    assert_type(model.module, CohereAsr)
    assert_type(model.config.languages, tuple[str, ...])
    assert_type(model.transcribe(str(recording), max_new_tokens=2).chunks[0].start, float)
    assert_type(model.transcribe([recording], "de", max_new_tokens=2)[0].srt(), str)


def use_pooled(model: refzoo.EmbeddingModel | refzoo.RerankModel | refzoo.ClassifierModel) -> None:
    assert_type(model.config.backbone.hidden_size, int)
    if isinstance(model, refzoo.EmbeddingModel):
        assert_type(model.embed(["It is", "It was"], "query", dimensions=8), Tensor)
    elif isinstance(model, refzoo.RerankModel):
        assert_type(model.rerank("Is it?", ["It is", "It was"]), Tensor)
    else:
        assert_type(model.classify("It is"), Tensor)
        assert_type(model.labels, list[str])


def use(source: Path, recording: Path) -> str:
    summary = refzoo.inspect(source, tensors=True)
    assert_type(summary.parameters, int)
    assert_type(summary.memory["packed"], int)
    assert_type(summary.refusal, str | None)
    assert_type(summary.tensors[0]["shape"], list[int])

    model = refzoo.load(source)
    if isinstance(model, refzoo.LanguageModel):
        use_text(model)
    elif isinstance(model, refzoo.DecisionModel):
        use_decision(model)
    elif isinstance(model, refzoo.SpeechModel):
        use_speech(model, recording)
    else:
        use_pooled(model)
    return model.task


def make_mistakes(model: refzoo.LanguageModel) -> None:
    """It never runs. Strict mypy fails on a comment here that has no error to hide."""
    model.generate("It is", temprature=0.5)  # type: ignore[call-overload]
    model.generate("It is", top_k="3")  # type: ignore[call-overload]
    refzoo.lode("model.gguf")  # type: ignore[attr-defined]
    refzoo.ops.RMSNorm("8")  # type: ignore[arg-type]
