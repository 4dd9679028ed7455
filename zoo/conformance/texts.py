"""The texts and chats on which tokenizers and templates usually differ."""

# The tokenizer has merges for these, so that a wrong split before the merges gives other ids.
WORDS = ("23", "123", "'s", "'S", "'ll", "ĠĠĠ", "ĊĊ", "ĠĊ", "Ġ1", "Ġ.", ".Ċ", "!!", "Ã©", "ĉĉ", "čĊ")
TEMPLATE = """\
{%- if messages[0].role != 'system' %}
    {{- '<|im_start|>system\\nBe brief.<|im_end|>\\n' }}
{%- endif %}
{% for message in messages %}
    {% if message.role == 'assistant' and not loop.last %}
<|im_start|>assistant
{{ message.content.split('</think>')[-1] | trim }}<|im_end|>
    {% else %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""

TEXTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "words": ("Plain words, contractions and punctuation", ("It is what you have.", "it's IT'S you'll!! . .\n")),
    "digits": ("Digits, which are split one by one", ("123 1234 12.3", "a123b ٣٤ ½")),
    "white-space": ("Runs of spaces, tabs and line ends", ("  the   of \n\n\tand\t\t\r\n", " ", "to \n\n\n in  ")),
    "unicode": (
        "Characters of several bytes",
        ("caf\u00e9 \u00c9t\u00e9", "日本語 🦙\u200d\u00a0x"),
    ),
    "special-tokens": (
        "Special tokens in a text, and texts that only start like one",
        ("<|im_start|>user the<|im_end|> <|endoftext|>", "<|im_start <|im_end|>|>"),
    ),
}


def _chat(*turns: tuple[str, str]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in turns]


CHATS: dict[str, tuple[str, tuple[list[dict[str, str]], ...]]] = {
    "system": (
        "The template's own system prompt, and one that is given",
        (_chat(("user", "Hi")), _chat(("system", "Be kind."), ("user", "Hi"))),
    ),
    "turns": (
        "Earlier turns, whose reasoning the template strips",
        (_chat(("user", "What is it?"), ("assistant", "<think>So.</think>\n\n It is. "), ("user", " And?\n")),),
    ),
    "markup": (
        "Content that looks like Jinja or HTML stays text",
        (_chat(("user", '{{ 1 + 1 }} {% if %} <b>&amp; "é" \\n')),),
    ),
}
