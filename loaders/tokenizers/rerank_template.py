"""Between a reranker's Jinja template in a folder and the plain one, with placeholders, that a GGUF has."""

import json
import re
from collections.abc import Mapping

from refzoo.models.reranker import PLACEHOLDER, filled
from refzoo.ops.errors import require

from .chat_template import render
from .messages import plain_options
from .tokenizer import Tokenizer

ROLES = {"instruction": "system", "query": "query", "document": "document"}  # of each placeholder's message
PLACEHOLDERS = {name: f"{{{name}}}" for name in ROLES}
# These texts reveal a template that trims, escapes, cuts or tests its inputs.
AWKWARD = {name: f' \n<{name}> "É" & {"long " * 2000}\n ' for name in ROLES}


def plain_template(tokenizer: Tokenizer, instruction: str | None) -> tuple[str, str]:
    """The template, and the instruction to use by default. With no `instruction`, that is the template's own."""
    jinja = tokenizer.template_for()

    def rendered(texts: Mapping[str, str]) -> str:
        messages = [{"role": ROLES[name], "content": text} for name, text in texts.items()]
        return render(jinja, plain_options(tokenizer.named) | {"messages": messages, "add_generation_prompt": False})

    template = rendered(PLACEHOLDERS)
    is_plain = rendered(AWKWARD) == filled(template, AWKWARD)
    require(is_plain, "the chat template changes the query or the document, which refzoo's reranker does not do")
    if instruction is not None:
        return template, instruction
    uninstructed = rendered({name: text for name, text in PLACEHOLDERS.items() if name != "instruction"})
    before, placeholder, after = template.partition(PLACEHOLDERS["instruction"])
    own = re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", uninstructed, re.DOTALL)
    return (template, own[1]) if placeholder and own else (uninstructed, "")


def jinja_template(template: str, instruction: str) -> str:
    """Every text goes in as a string literal, so none of it is read as Jinja."""
    lines = []
    # The parts are a text and a placeholder's name in turn.
    for index, part in enumerate(PLACEHOLDER.split(template)):
        if index % 2 == 0:
            expression = _literal(part)
        else:
            expression = f'messages | selectattr("role", "eq", "{ROLES[part]}") | map(attribute="content") | first'
            if part == "instruction":
                expression += f" | default({_literal(instruction)})"
        lines.append(f"{{{{- {expression} -}}}}")
    return "\n".join(lines)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
