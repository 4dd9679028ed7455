"""The process that renders chat templates, in Jinja's sandbox and with the names that transformers gives them.

A template is untrusted code. The sandbox limits what it can reach, but not what it can spend, and a single
expression such as `9**(9**9)` cannot be interrupted from Python. So the operating system holds this process to its
limits. It runs as a script, and imports nothing of refzoo so that it starts quickly.
"""

import faulthandler
import json
import signal
import sys
from datetime import datetime
from functools import lru_cache
from io import StringIO
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_OUTPUT_BYTES = 64 * 2**20
MAX_MEMORY_BYTES = 2**30
MAX_ERROR_CHARACTERS = 500


class _GenerationBlock(Extension):
    """{% generation %} marks the assistant's text for transformers' trainers, and prints what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's own filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _environment() -> jinja2.Environment:
    extensions = [loopcontrols, _GenerationBlock]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.intercepted_binops = frozenset("*")  # Otherwise Jinja writes a constant product out as source code.
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _fail, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    return _environment().from_string(template)


def _reply(template: str, variables: dict[str, Any] | None) -> tuple[bool, str]:
    """True and the text, or False and the cause of the failure. With no variables, the text lists those it reads."""
    output = StringIO()
    size = 0
    try:
        if variables is None:
            return True, " ".join(meta.find_undeclared_variables(_environment().parse(template)))
        for piece in _compile(template).generate(variables):
            size += len(piece.encode(errors="surrogatepass"))
            if size > MAX_OUTPUT_BYTES:
                return False, "its output is over the limit of 64 MiB"
            output.write(piece)
        return True, output.getvalue()
    except MemoryError:
        return False, "it needs more memory than the limit of 1 GiB"
    except Exception as error:  # A program can fail in any way.
        return False, f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS]


def _limit_memory() -> None:
    """Only Linux enforces such a limit. Elsewhere the limit on time bounds what a template can fill."""
    if sys.platform == "linux":
        import resource

        inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
        if inherited == resource.RLIM_INFINITY or inherited > MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, hard))


def _end_process_after(seconds: float) -> None:
    """Zero cancels it. Outside Windows only processor time counts, so a busy machine causes no refusal."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    _limit_memory()
    print("ready", flush=True)
    for request in sys.stdin:
        template, variables, seconds = json.loads(request)
        _end_process_after(seconds)
        reply = _reply(template, variables)
        _end_process_after(0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
