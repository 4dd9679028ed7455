"""Chat templates, rendered in Jinja's sandbox with the names and filters that transformers gives them."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from refzoo.ops.errors import RefzooError


class _GenerationBlock(Extension):
    """{% generation %} marks the assistant's text for transformers' trainers, and prints what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML and sorts keys


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    extensions = [loopcontrols, _GenerationBlock]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _fail, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(template)


def render(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compile(template).render(variables)
    except Exception as error:  # a template is a program, and can fail in any way
        advice = "check the messages, or set tokenizer.chat_template"
        raise RefzooError(f"the chat template failed ({type(error).__name__}: {error}); {advice}") from error
