"""What a chat template is given, and what it may spend."""

import enum
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from oracles import HOME
from refzoo import RefzooError, load_tokenizer
from refzoo.loaders.tokenizers import chat_template
from refzoo.tiny_models import tiny_model

EVERYTHING = "{{ messages | tojson }} {{ tools | tojson }} {{ documents | tojson }} {{ eos_token }} {{ level }}"
STRINGS = "{% for m in messages %}<{{ m.role }}>{{ '' + m.content }}</end>\n{% endfor %}"
TRIMS = STRINGS.replace("'' + m.content", "m.content | trim")
PARTS = STRINGS.replace("'' + m.content", "m.content if m.content is string else m.content | join('+', 'text')")
HI = {"role": "user", "content": "Hi"}
CALL = {"type": "function", "id": "123456789", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


class Unit(enum.Enum):
    METRES = "m"
    FEET = "ft"


@dataclass
class Said:
    role: str
    content: str
    name: str | None = None


def weather(city: str, days: int | None = 1, scale: str = "C") -> float:
    """Gets the weather.

    It may be wrong.

    Args:
        city (str): The city's name,
            for example: Oslo.

        days:
            How far ahead.
        scale: The scale (choices: ["C", " F"])

    Returns:
        The temperature.

    Raises:
        KeyError: Never.
    """


class Atlas:
    def route(
        self,
        stops: list[tuple[float, float]],
        unit: Unit,
        mode: Literal["car", 1] | None,
        tags: dict[str, Any],
        speed: str | float | list = 0,
        avoid: list[str] | bool = False,
    ) -> Said:
        """Plans a route.

        Args:
            stops: Where.
            unit: In what.
            mode: How.
            tags: Notes.
            speed: How fast.
            avoid: Where not.
        """


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_model("llama").tokenizer


@pytest.fixture(scope="module")
def theirs(tokenizer):
    reference = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend, **tokenizer.named)

    def prompt(template, messages, **options):
        options["add_generation_prompt"] = not options.get("continue_final_message")
        return reference.apply_chat_template(messages, chat_template=template, tokenize=False, **options)

    return prompt


@pytest.fixture
def ours(tokenizer):
    def prompt(template, messages, **options):
        tokenizer.chat_template = template
        return tokenizer.chat_prompt(messages, **options)

    return prompt


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([{"role": "user", "content": parts("a", "b")}], {}),
        ([HI, {"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": {"a": 1}}], {}),
        ([Said("user", "Hi"), {"role": "assistant", "content": "a", "reasoning": "b", "tool_calls": None}], {}),
        ([HI], {"tools": [weather, Atlas().route, {"name": "by hand"}]}),
        ([HI], {"documents": [{"title": "é", "text": "<b>"}], "level": np.int64(3)}),
    ],
)
def test_a_template_sees_what_transformers_shows_it(ours, theirs, messages, options):
    assert ours(EVERYTHING, messages, **options) == theirs(EVERYTHING, messages, **options)


@pytest.mark.parametrize("template", [STRINGS, TRIMS, PARTS])
@pytest.mark.parametrize("prefill", ["<", "end", " It is ", "\n>\n"])
def test_a_prefill_ends_the_prompt_once(ours, theirs, template, prefill):
    content = parts("first", prefill) if template == PARTS else prefill
    messages = [HI, {"role": "assistant", "content": content}]
    expected = theirs(template, messages, continue_final_message=True)
    assert ours(template, messages, continue_final_message=True) == expected


def test_reasoning_can_be_continued(ours):
    messages = [HI, {"role": "assistant", "content": "", "reasoning": "So"}]
    template = "<think>{{ messages[-1].reasoning_content }}</think>"
    assert ours(template, messages, continue_final_message="reasoning") == "<think>So"


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize("body", ["{{ '' + m.content }}CALLS", "{% if m.content is none %}CALLS{% endif %}"])
def test_a_tool_call_has_the_empty_content_that_its_template_wants(ours, body, content):
    template = "{% for m in messages %}" + body.replace("CALLS", "{{ m.tool_calls[0].function.name }}") + "{% endfor %}"
    assert ours(template, [{"role": "assistant", "tool_calls": [CALL], **content}]) == "weather"


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("f.arguments | tojson", '{"city": "Oslo"}'),
        ("f.arguments | items | first | join('=')", "city=Oslo"),
        ("'' + f.arguments", '{"city":"Oslo"}'),
        ("f.arguments", '{"city":"Oslo"}'),
    ],
)
def test_arguments_in_a_json_string_are_encoded_once(ours, expression, expected):
    template = "{% set f = messages[0].tool_calls[0].function %}{{ f.name }} {{ " + expression + " }}"
    assert ours(template, calling('{"city":"Oslo"}')) == f"weather {expected}"


def test_a_template_that_wants_arguments_as_text_gets_json(ours):
    template = "{% set f = messages[0].tool_calls[0].function %}{{ f.name + f.arguments }}"
    assert ours(template, calling({"city": "Oslo"})) == 'weather{"city": "Oslo"}'


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (STRINGS, [{"role": "user", "content": "weather"}, *calling({})], "drops a tool call in message 1"),
        ("{{ messages[0].tool_calls[0] }}", [{"role": "assistant", "tool_calls": [CALL, CALL]}], "drops a tool call"),
        ("{{ messages[1].content }}", [{"role": "system", "content": "Hi"}, HI], "drops message 0.*'system'"),
        ("{{ messages[0].content }}", [HI, {"role": "tool", "content": "Hi"}], "drops message 1.*'tool'"),
        (EVERYTHING, calling("city=Oslo"), "arguments of weather: not valid JSON"),
        (EVERYTHING, calling('"{}"'), "must be a JSON object"),
        (EVERYTHING, [{"role": "assistant", "tool_calls": ["weather"]}], "tool_calls must be"),
    ],
)
def test_a_message_that_would_be_lost_is_refused(ours, template, messages, cause):
    with pytest.raises(RefzooError, match=cause):
        ours(template, messages)


def test_an_option_counts_only_where_the_template_reads_it(ours):
    template = "{# mood #}{% for m in messages %}{{ m.tone }} style{% endfor %}{% set level = level | default(1) %}"
    assert ours(template + "{{ level }}", [HI], level=2, tools=None) == " style2"
    for name in ("mood", "m", "tone", "style", "lev"):
        with pytest.raises(RefzooError, match=f"unknown option {name}:"):
            ours(template, [HI], **{name: 1})


@pytest.mark.parametrize(
    ("template", "content", "options", "cause"),
    [
        (STRINGS, parts("a"), {}, "template failed.*list"),
        ("{{ messages[0].content[0].text }}", parts("a", "a"), {}, "drops text.*message 0"),
        (PARTS, [{"type": "image", "url": "a.png"}], {}, "message 0: its content.*image"),
        (PARTS, 3, {}, "message 0: its content"),
        (EVERYTHING, "a", {"tools": [lambda: 1]}, "<lambda>.*docstring"),
        (EVERYTHING, "a", {"tools": [parts]}, "parts.*docstring"),
        (EVERYTHING, "a", {"tools": [len]}, "len.*obj.*type hint"),
        (EVERYTHING, "a", {"tools": ["weather"]}, "tools must be a list of"),
        (EVERYTHING, "a", {"tools": [{"function": weather}]}, "tools: .*not <function"),
        (EVERYTHING, "a", {"level": date(2026, 3, 1)}, "level: .*JSON.*not datetime.date"),
        ("{{ messages[0].content }}", parts("a"), {}, "prints a list of parts"),
        (STRINGS + "{# tools #}", "a", {"tools": [weather]}, "no place for tools"),
        (STRINGS, "a", {"documents": [{"text": "b"}]}, "no place for documents"),
        (EVERYTHING, "a", {"documents": ["text"]}, "documents must be a list of"),
        ("{{ messages[0].content | upper }}", "a", {"continue_final_message": True}, "cannot be continued"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(ours, template, content, options, cause):
    with pytest.raises(RefzooError, match=cause):
        ours(template, [{"role": "user", "content": content}], **options)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9**(9**9) }}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_an_endless_template_is_refused_and_the_next_one_renders(ours, monkeypatch, template):
    with monkeypatch.context() as patch:
        patch.setattr(chat_template, "BASE_SECONDS", 0.1)
        with pytest.raises(RefzooError, match="still at work after the limit"):
            ours(template, [HI])
    assert ours(STRINGS, [HI]) == "<user>Hi</end>\n"


def test_a_model_with_an_endless_template_is_refused(folder, monkeypatch):
    root = folder("llama")
    (root / "chat_template.jinja").write_text("{{ 8**(9**9) }}")
    monkeypatch.setattr(chat_template, "BASE_SECONDS", 0.1)
    with pytest.raises(RefzooError, match=r"llama: the chat template failed.*limit of 0\.1 s"):
        load_tokenizer(root)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.parametrize("value", ["'a' * 2**31", "[0] * 2**28", "'a' | center(2**31)", "'{:>2147483647}'.format(1)"])
def test_a_template_cannot_fill_the_memory(ours, value):
    with pytest.raises(RefzooError, match="more memory than the limit"):
        ours("{{ (" + value + ") | length }}", [HI])


def test_the_output_is_limited_in_bytes(ours):
    with pytest.raises(RefzooError, match="over the limit of 64 MiB"):
        ours("{% for _ in range(33) %}{{ text }}{% endfor %}", [HI], text="é" * 2**20)


def test_threads_get_their_own_prompts():
    with ThreadPoolExecutor(4) as pool:
        rendered = pool.map(lambda number: chat_template.render("{{ n }}", {"n": number}), range(100))
    assert list(rendered) == list(map(str, range(100)))


@pytest.mark.oracle
def test_published_templates_render_long_chats_as_in_transformers(ours, theirs):
    used = [{"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "Cold"}]
    used[1]["tool_call_id"] = CALL["id"]
    reply = {"role": "assistant", "content": "It is. " * 50}
    compared = 0
    for path in sorted((HOME / "source/models/templates").glob("*.jinja")):
        for messages, options in (([HI, reply] * 200 + [HI], {}), ([HI, *used], {"tools": [weather]})):
            try:
                expected = theirs(path.read_text(), messages, **options)
            except Exception:  # Some are for speech, or use llama.cpp's own functions.
                continue
            if options and not all(word in expected for word in ("Gets the weather", "Oslo", "Cold")):
                continue  # refzoo refuses what such a template drops.
            prompt = ours(path.read_text(), messages, **options)
            assert prompt == expected or "strftime_now" in path.read_text(), path.name
            compared += 1
    assert compared > 100
