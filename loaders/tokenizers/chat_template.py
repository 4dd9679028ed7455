"""Renders chat templates in a process of their own, which bounds their time, their memory and their output."""

import atexit
import marshal
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from refzoo.ops.errors import RefzooError

from .template_values import KeptObjects, Question

SCRIPT = Path(__file__).with_name("template_process.py")
BASE_SECONDS = 1.0
MAX_SECONDS = 30.0
SECONDS_PER_MESSAGE = 0.002  # Some published templates look through the whole chat for each message.
ADVICE = "check the messages, or set tokenizer.chat_template"


class TemplateFailure(RefzooError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the chat template failed ({cause}); {ADVICE}")


class _Overrun(TemplateFailure):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"it was still at work after the limit of {seconds:.1f} s")


_endless: dict[str, str] = {}  # The templates that overran in `probe`, with the error of each.


class _Renderer:
    """Keeps one process for all templates, and starts another when a template has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, template: str, variables: dict[str, Any], seconds: float) -> tuple[bool, str]:
        with self._lock:
            try:
                return self._converse(template, variables, seconds)
            except BrokenPipeError:
                self._stop()
                return False, "the messages need more memory than the limit of 1 GiB"
            except EOFError:
                self._stop()
                raise _Overrun(seconds) from None
            except BaseException:  # After Ctrl-C, the reply that is still to come would answer the next request.
                self._stop()
                raise

    def _converse(self, template: str, variables: dict[str, Any], seconds: float) -> tuple[bool, str]:
        """The template's questions about the caller's objects are answered here, within the same limit on time."""
        kept = KeptObjects((template, variables, seconds))
        process = self._running()
        kind, content = _exchange(process, kept.request)
        deadline = time.thread_time() + seconds
        while kind not in ("text", "failure"):
            if time.thread_time() > deadline:
                raise _Overrun(seconds)
            kind, content = _exchange(process, kept.answer(Question(kind, content)))
        return kind == "text", content

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process and self._process.poll() is None:
            return self._process
        self._stop()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", SCRIPT],  # It finds Jinja on our own path, and runs no start-up file.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(str(entry) for entry in sys.path if entry)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            assert self._process.stdout
            marshal.load(self._process.stdout)  # It says that it is ready.
        except (OSError, EOFError, ValueError) as error:
            raise RefzooError(f"{sys.executable} cannot run {SCRIPT} for the chat template ({error})") from None
        return self._process

    def _stop(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:  # Leaving the block closes the pipes, and waits.
                self._process.kill()
        self._process = None


def _exchange(process: subprocess.Popen[bytes], message: bytes) -> tuple[str, Any]:
    assert process.stdin
    assert process.stdout
    process.stdin.write(marshal.dumps(message))
    process.stdin.flush()
    return marshal.load(process.stdout)


@cache
def _renderer(process_id: int) -> _Renderer:
    """A forked process must not share its parent's pipes, so each has a renderer of its own."""
    return _Renderer()


def render(template: str, variables: dict[str, Any]) -> str:
    if template in _endless:
        raise RefzooError(_endless[template])
    seconds = BASE_SECONDS + SECONDS_PER_MESSAGE * len(variables.get("messages", ()))
    succeeded, text = _renderer(os.getpid()).ask(template, variables, min(seconds, MAX_SECONDS))
    if not succeeded:
        raise TemplateFailure(text)
    return text


def probe(template: str, variables: dict[str, Any]) -> str | None:
    """Renders a very short chat, if the template can. One that overruns even here is not waited for again."""
    if template in _endless:
        return None
    try:
        return render(template, variables)
    except _Overrun as overrun:
        _endless[template] = str(overrun)
        return None
    except TemplateFailure:
        return None
