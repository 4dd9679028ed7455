"""Where a text is cut or joined, each piece has the tokens that the model expects."""

import pytest

import refzoo
from refzoo import RefzooError
from refzoo.loaders.tokenizers import messages
from refzoo.loaders.tokenizers.tokenizer import Tokenizer, frame
from refzoo.loaders.tokenizers.tokenizer_gguf import sentencepiece_backend
from refzoo.text.text_stream import TextStream
from refzoo.tiny_models import tiny_model

ASKED = {"role": "user", "content": "a"}
CALL = {"function": {"name": "tide", "arguments": {}}}


@pytest.fixture
def model():
    return tiny_model("qwen3")


@pytest.fixture
def spaced(model):
    """As Llama 2's, its tokenizer puts a BOS and a space before a text."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a", "▁b"]
    backend = sentencepiece_backend({piece: index for index, piece in enumerate(pieces)}, {"▁a": 0, "▁b": 0}, None)
    backend.add_special_tokens(["<s>", "</s>"])
    frame(backend, [backend.token_to_id("<s>")], [])
    template = "<s>{% for m in messages %}{{ m.content + (':' if m.role == 'user' else '</s>') }}{% endfor %}"
    tokenizer = Tokenizer(backend, end_ids=(backend.token_to_id("</s>"),), chat_template=template)
    return refzoo.LanguageModel(model.module, tokenizer)


def read(model, row, **options):
    return refzoo.training_task(model, **options).read([row])


def scored(model, example):
    return model.tokenizer.pieces(label for label in example.labels[1:] if label >= 0)


@pytest.mark.parametrize(("word", "tokens"), [("that", [" that"]), ("4", [" ", "4"])])
def test_a_prompts_last_space_goes_with_the_continuation(model, word, tokens):
    score = model.score("It is ", word)
    assert score.tokens == tokens
    assert score == model.score("It is", f" {word}")
    (example,) = read(model, {"prompt": "It is ", "completion": word})
    assert example.ids == model.tokenizer.encode(f"It is {word}<|im_end|>")
    assert scored(model, example) == [*tokens, "<|im_end|>"]
    assert model.score("It is\n", "4").tokens == ["4"]


def test_a_line_break_goes_along_where_a_token_joins_it_to_the_continuation(smol):
    prompt, continuation = smol.continuation_ids("if x:\n", "    return")
    assert prompt + continuation == smol.tokenizer.encode("if x:\n    return")


def test_no_end_token_stands_between_a_prompt_and_its_continuation(spaced):
    tokenizer = spaced.tokenizer
    frame(tokenizer.backend, [tokenizer.token_id("<s>")], [tokenizer.token_id("</s>")])
    for continuation in (" b", [tokenizer.token_id("▁b")]):
        assert list(map(tokenizer.pieces, spaced.continuation_ids("a", continuation))) == [["<s>", " a"], [" b"]]


def test_a_reply_gets_no_space_of_its_own(spaced):
    (example,) = read(spaced, {"messages": [ASKED, {"role": "assistant", "content": "b"}]})
    assert scored(spaced, example) == ["b", "</s>"]


@pytest.mark.parametrize("text", ["a b a b a", "<s>a b a b a</s>"])
def test_each_window_has_one_bos(spaced, text):
    windows = read(spaced, {"text": text}, window=4)
    assert ["".join(spaced.tokenizer.pieces(one.ids)) for one in windows] == ["<s> a b a", "<s> a b a", "<s> a</s>"]
    assert [scored(spaced, one) for one in windows] == [[" a", " b", " a"], [" b", " a"], ["</s>"]]
    with pytest.raises(RefzooError, match="window of 2 tokens"):
        read(spaced, {"text": text}, window=2)


def test_a_word_keeps_its_space_after_a_character_of_several_tokens(spaced):
    prompt = spaced.prompt_ids("🦀")
    stream = TextStream(spaced.tokenizer, prompt=prompt)
    stream.push(spaced.tokenizer.token_id("▁a"))
    assert stream.take() == " a"
    assert spaced.tokenizer.pieces(prompt[-2:]) == [r"\xa6", r"\x80"]


def long_chat(turns):
    replies = [{"role": "assistant", "content": str(turn % 10), "weight": int(turn != 2)} for turn in range(turns)]
    return {"messages": [{"role": "system", "content": "b"}, *(one for reply in replies for one in (ASKED, reply))]}


def test_the_work_of_reading_a_chat_grows_with_its_length(model, monkeypatch):
    def counting(template, variables, render=messages.render):
        rendered[-1] += len(variables["messages"])
        return render(template, variables)

    monkeypatch.setattr(messages, "render", counting)
    rendered = []
    for turns in (10, 50):
        rendered.append(0)
        chat = long_chat(turns)
        (example,) = read(model, chat)
        whole = model.tokenizer.chat_prompt(chat["messages"], add_generation_prompt=False)
        assert example.ids == model.tokenizer.encode(whole.rstrip())
        assert scored(model, example)[::2] == [str(turn % 10) for turn in range(turns) if turn != 2]
    assert rendered[1] < 6 * rendered[0]


@pytest.mark.parametrize(
    ("addition", "sequences"),
    [("{{ loop.index }}", 1), ("{{ '!' if loop.last and message.role == 'assistant' }}", 7)],
)
def test_a_long_chat_follows_a_template_that_counts_or_rewrites_turns(model, addition, sequences):
    model.tokenizer.chat_template = model.tokenizer.chat_template.replace("<|im_end|>", f"{addition}<|im_end|>")
    chat = long_chat(8)
    examples = read(model, chat)
    assert len(examples) == sequences
    whole = model.tokenizer.chat_prompt(chat["messages"], add_generation_prompt=False)
    assert examples[-1].ids == model.tokenizer.encode(whole.rstrip())


@pytest.mark.parametrize(
    ("reply", "fields", "cause"),
    [
        ({"content": "", "tool_calls": [CALL]}, {}, "drops a tool call"),
        ({"content": "b", "reasoning_content": "Hm"}, {}, "no place for a reply's reasoning"),
        ({"content": "b"}, {"tools": [CALL]}, "no place for tools"),
        ({"content": "b"}, {"chat_template_kwargs": {"mood": 1}}, "unknown option mood"),
    ],
)
def test_a_row_that_the_template_would_shorten_is_refused(model, reply, fields, cause):
    with pytest.raises(RefzooError, match=cause):
        read(model, {"messages": [ASKED, {"role": "assistant", **reply}], **fields})


def test_text_that_the_template_drops_beside_a_tool_call_is_refused(model):
    model.tokenizer.chat_template = model.tokenizer.chat_template.replace(
        "message.content", "message.tool_calls or message.content"
    )
    with pytest.raises(RefzooError, match="text beside its tool calls"):
        read(model, {"messages": [ASKED, {"role": "assistant", "content": "Wait", "tool_calls": [CALL]}]})


def test_texts_with_and_without_a_completion_are_refused(model):
    with pytest.raises(RefzooError, match=r"lack the completion.*row 2"):
        refzoo.training_task(model).read([{"text": "2+2=", "completion": "4"}, {"text": "3+3=", "completion": None}])
