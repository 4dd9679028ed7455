"""Renders chat templates in a process of their own, which bounds their time, their memory and their output."""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from refzoo.ops.errors import RefzooError, require

SCRIPT = Path(__file__).with_name("template_process.py")
BASE_SECONDS = 1.0
MAX_SECONDS = 30.0
SECONDS_PER_MESSAGE = 0.002  # Some published templates look through the whole chat for each message.
FAILED = "the chat template failed ({}); check the messages, or set tokenizer.chat_template"


class TemplateFailure(RefzooError):
    """The template raised an error. Other messages may still work."""


class _Renderer:
    """Keeps one process for all templates, and starts another when a template has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, template: str, variables: dict[str, Any] | None, seconds: float) -> str:
        with self._lock:
            reply = b""
            try:
                with suppress(BrokenPipeError):
                    reply = self._exchange(json.dumps([template, variables, seconds]))
            finally:
                if not reply:  # After Ctrl-C, the reply that is still to come would answer the next request.
                    self._stop()
        require(reply, FAILED.format(f"it was still at work after the limit of {seconds:.1f} s, or out of memory"))
        succeeded, text = json.loads(reply)
        if not succeeded:
            raise TemplateFailure(FAILED.format(text))
        return str(text)

    def _exchange(self, request: str) -> bytes:
        """A request and its reply are a line of JSON each."""
        is_new = self._process is None
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-S", "-P", SCRIPT],  # It finds Jinja on our own path, and runs no start-up file.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(entry) for entry in sys.path if entry)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._process.stdin
        assert self._process.stdout
        if is_new:
            require(self._process.stdout.readline(), f"{sys.executable} cannot run {SCRIPT} for the chat template")
        self._process.stdin.write(request.encode() + b"\n")
        self._process.stdin.flush()
        return self._process.stdout.readline()

    def _stop(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:  # Leaving the block closes the pipes, and waits.
                self._process.kill()
        self._process = None


@cache
def _renderer(process_id: int) -> _Renderer:
    """A forked process must not share its parent's pipes, so each has a renderer of its own."""
    return _Renderer()


def render(template: str, variables: dict[str, Any]) -> str:
    seconds = BASE_SECONDS + SECONDS_PER_MESSAGE * len(variables.get("messages", ()))
    return _renderer(os.getpid()).ask(template, variables, min(seconds, MAX_SECONDS))


@lru_cache(maxsize=8)
def variable_names(template: str) -> frozenset[str]:
    """The variables that the template reads. Jinja evaluates constants to find them, so the limits apply here too."""
    return frozenset(_renderer(os.getpid()).ask(template, None, BASE_SECONDS).split())
