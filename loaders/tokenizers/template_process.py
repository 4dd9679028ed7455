"""The process that renders chat templates, in Jinja's sandbox and with the names that transformers gives them.

A template is a stranger's program. The sandbox limits what it can reach, but not what it can spend, and a single
expression such as `9**(9**9)` cannot be interrupted from Python. So the operating system holds this process to its
limits. It runs as a script, and imports nothing of refzoo so that it starts quickly.
"""

import faulthandler
import json
import marshal
import pickle
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from io import BytesIO, StringIO
from typing import Any, Literal, NoReturn

import jinja2
from jinja2 import nodes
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


def _asking(operation: str, reflected: bool = False) -> Callable[..., Any]:
    def method(kept: "_Kept", *others: object) -> Any:
        return _ask(operation, *others, kept) if reflected else _ask(operation, kept, *others)

    return method


class _Kept:
    """Stands for an object that the parent has kept. template_values.py answers for it."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return _ask("attribute", self, name)

    def __call__(self, /, *positional: object, **keywords: object) -> object:
        return _ask("call", self, tuple(keywords), *positional, *keywords.values())

    def __getitem__(self, key: object) -> object:
        if isinstance(key, slice):  # marshal cannot send a slice.
            return _ask("slice", self, key.start, key.stop, key.step)
        return _ask("getitem", self, key)

    __add__ = _asking("add")
    __bool__ = _asking("bool")
    __contains__ = _asking("contains")
    __eq__ = _asking("eq")
    __float__ = _asking("float")
    __format__ = _asking("format")
    __ge__ = _asking("ge")
    __gt__ = _asking("gt")
    __hash__ = _asking("hash")
    __int__ = _asking("int")
    __iter__ = _asking("iter")
    __le__ = _asking("le")
    __len__ = _asking("len")
    __lt__ = _asking("lt")
    __next__ = _asking("next")
    __radd__ = _asking("add", reflected=True)
    __repr__ = _asking("repr")
    __rsub__ = _asking("sub", reflected=True)
    __str__ = _asking("str")
    __sub__ = _asking("sub")


class _Receiver(pickle.Unpickler):
    def persistent_load(self, number: int) -> _Kept:
        return _Kept(number)


def _ask(operation: str, *arguments: object) -> object:
    _send((operation, [(True, value._number) if isinstance(value, _Kept) else (False, value) for value in arguments]))
    error, result = _receive()
    if error:
        raise error(result)
    return result


def _json_data(value: object) -> object:
    if not isinstance(value, _Kept):
        raise TypeError(f"JSON cannot hold a value of the type {type(value).__name__}")
    return _ask("json", value)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(form: str) -> str:
    return datetime.now().strftime(form)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's own filter, which escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=_json_data
    )


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    extensions = [loopcontrols, _GenerationBlock]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.intercepted_binops = frozenset("*")  # Jinja would else write a constant product out as source code.
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _fail, "strftime_now": _now}
    return environment.from_string(template)


def _reply(template: str, variables: dict[str, Any]) -> tuple[Literal["text", "failure"], str]:
    """The rendered text, or the cause of the failure."""
    output = StringIO()
    size = 0
    try:
        for piece in _compile(template).generate(variables):
            size += len(piece.encode(errors="surrogatepass"))
            if size > MAX_OUTPUT_BYTES:
                return "failure", "its output is over the limit of 64 MiB"
            output.write(piece)
        return "text", output.getvalue()
    except MemoryError:
        return "failure", "it needs more memory than the limit of 1 GiB"
    except Exception as error:  # A program can fail in any way.
        return "failure", f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS]


def _limit_memory() -> None:
    """Only Linux enforces such a limit. Elsewhere the limit on time bounds what a template can fill."""
    if sys.platform == "linux":
        import resource

        inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
        if inherited == resource.RLIM_INFINITY or inherited > MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, hard))


def _end_process_after(seconds: float) -> None:
    """Zero cancels it. Outside Windows only processor time counts, so a busy machine refuses nothing more."""
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _send(value: str | tuple[str, Any]) -> None:
    marshal.dump(value, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _receive() -> Any:
    return _Receiver(BytesIO(marshal.load(sys.stdin.buffer))).load()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    _limit_memory()
    _send("ready")
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        template, variables, seconds = _receive()
        _end_process_after(seconds)
        reply = _reply(template, variables)
        _end_process_after(0)
        _send(reply)


if __name__ == "__main__":
    _serve()
