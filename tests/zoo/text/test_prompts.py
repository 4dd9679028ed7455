"""Stop strings, framing tokens, over-long prompts and NumPy's numbers."""

import numpy as np
import pytest
import torch
from tokenizers import processors

import refzoo
from helpers import REQUEST
from refzoo import RefzooError
from refzoo.text.text_stream import TextStream
from refzoo.tiny_models import tiny_model

HUGE = "It is what you have. " * 50_000


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


class CountingBackend:
    """Adds up the characters that reach the tokenizer."""

    def __init__(self, backend):
        self.backend = backend
        self.characters = 0

    def encode(self, text, **options):
        self.characters += len(text)
        return self.backend.encode(text, **options)

    def __getattr__(self, name):
        return getattr(self.backend, name)


@pytest.mark.parametrize(
    ("stop", "text", "stopped"),
    [
        ("<|im_start|>", "it is", True),
        ("is<|im_start|>user", "it ", True),
        ("<|im_start|>system", "it isuser end", False),
        ("<|im_start", "it is", True),
        ("<|", "it is", True),
        ("is<|im_", "it ", True),
        ("<|im_end", "it isuser end", False),
        ("start", "it isuser end", False),
        ("isuser", "it ", True),
        (" end<|im_end|>", "it isuser", True),
        ("<|im_end|>", "it isuser end", False),
    ],
)
def test_a_stop_string_can_hold_special_tokens(model, stop, text, stopped):
    stream = TextStream(model.tokenizer, [stop])
    streamed = ""
    for token in model.tokenizer.encode("it is<|im_start|>user end"):
        if not stream.stopped:
            stream.push(token)
            streamed += stream.take()
    stream.finish(end_token=model.tokenizer.token_id("<|im_end|>"))
    assert (streamed + stream.take(), stream.text, stream.stopped) == (text, text, stopped)


def test_generation_stops_at_a_special_stop_string(model):
    start = model.tokenizer.token_id("<|im_start|>")
    with refzoo.patch(model.module, {"lm_head": torch.eye(512)[start]}):
        result = model.generate("it", 5, stop="<|im_start|>")
    assert (result.token_ids, result.stop_reason) == ([start], "stop_string")


@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A <|im_end|>"])
def test_formatted_text_gets_no_second_bos_or_end_token(frame):
    model = tiny_model("llama")
    tokenizer = model.tokenizer
    tokenizer.backend.add_special_tokens(["<s>"])
    specials = [(text, tokenizer.token_id(text)) for text in ("<s>", "<|im_end|>")]
    tokenizer.backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=specials)
    assert model.generate("<s>it", 1).prompt_ids == model.generate("it", 1).prompt_ids == tokenizer.encode("it")

    texts = ["it", "<s>it", "<s>it<|im_end|>", "<s>it<|im_end|>\n", "it<|im_end|>is"]
    examples = refzoo.training_task(model).read([{"text": text} for text in texts])
    expected = [*["<s>it<|im_end|>"] * 3, "<s>it<|im_end|>\n", "<s>it<|im_end|>is<|im_end|>"]
    assert [tokenizer.decode(example.ids) for example in examples] == expected


def read_row(model, row):
    return refzoo.training_task(model).read([row])


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate(HUGE),
        lambda model: model.chat(HUGE),
        lambda model: model.logits(HUGE),
        lambda model: read_row(model, {"text": HUGE}),
        lambda model: read_row(
            model, {"messages": [{"role": role, "content": HUGE} for role in ("user", "assistant")]}
        ),
    ],
)
def test_a_huge_prompt_is_refused_after_a_part_of_it(model, monkeypatch, call):
    monkeypatch.setattr(model.tokenizer, "backend", CountingBackend(model.tokenizer.backend))
    with pytest.raises(RefzooError, match=r"over 8,192 tokens.*context"):
        call(model)
    assert model.tokenizer.backend.characters < len(HUGE) / 10


def test_a_golden_refuses_a_huge_prompt(model, tmp_path):
    with pytest.raises(RefzooError, match=r"over 8,192 tokens.*context"):
        refzoo.golden(model, tmp_path / "golden.safetensors", prompt=HUGE)


def test_a_huge_state_or_option_is_refused_after_a_part_of_it():
    model = tiny_model("decision2")
    model.tokenizer.backend = CountingBackend(model.tokenizer.backend)
    huge_option = {"type": "choice", "instructions": "Which?", "criteria": {"a": HUGE, "b": None}}
    for state, questions in ((HUGE, REQUEST["questions"]), ("Short", {"which": huge_option})):
        answers = model.system_one(state, questions)["answers"]
        assert {answer["error"] for answer in answers.values()} == {"max_length_exceeded"}
        with pytest.raises(RefzooError, match="max_input_tokens"):
            model.rows(state, questions)
    assert model.tokenizer.backend.characters < len(HUGE) / 3


@pytest.mark.parametrize("text", [" description" * 900, "<|endoftext|>" * 900])
def test_a_long_text_that_just_fits_is_not_refused(monkeypatch, text):
    monkeypatch.setattr("refzoo.loaders.tokenizers.tokenizer.SLICE_CHARACTERS", 1000)
    tokenizer = tiny_model("llama").tokenizer
    assert not tokenizer.overflows(text, len(tokenizer.encode(text)))


def test_numpy_numbers_are_options(model, monkeypatch):
    monkeypatch.setattr(model, "fused", False)
    options = {"temperature": np.float32(2), "top_k": np.int8(40), "top_p": np.float16(0.5), "seed": np.int64(1)}
    expected = model.generate([7] * 300, 3, temperature=2.0, top_k=40, top_p=0.5, seed=1)
    assert model.generate(np.full(300, 7), np.uint8(3), batch_size=np.int8(2), **options) == expected
