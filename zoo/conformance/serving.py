"""A port that is an OpenAI-style server. It is started on loopback, once for each model."""

import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from refzoo.goldens.record.stored_golden import read_golden
from refzoo.loaders.containers.json_files import MAX_BYTES
from refzoo.loading import load_config, load_tokenizer
from refzoo.models import DecoderConfig
from refzoo.ops.errors import RefzooError, require

from .completions import Completions
from .ports import Command, GivenCommand, Job, Outcome, Port, ending_of, failure, last_words
from .processes import GRACE_SECONDS, Process, Processes
from .stored_suite import Case, read_requests

HOST = "127.0.0.1"
POLL_SECONDS = 0.02


class ServerPort(Port):
    command: Command
    flag = "--serve"
    stays_loaded = True

    def __init__(self, given: GivenCommand, timeout: float) -> None:
        self.command = Command(given, ["{model}", "{port}"], "llama-server -m {model} --port {port}")
        self.timeout = timeout

    def obstacle(self, case: Case, root: Path) -> str | None:
        if not case.goldens:
            return "a completions API does not show its tokenizer's ids"
        task = read_golden(root / case.goldens[0]).about.task
        if task != "text":
            return f"a completions API does not run the task {task}"
        if case.features:
            return f"a completions API has no {' or '.join(case.features)}"
        return None

    def run(self, jobs: Sequence[Job], processes: Processes) -> Iterator[Outcome]:
        """The jobs have one model. A server that dies on a case is started again for the next."""
        model = jobs[0].model
        completions = _completions(model)
        left = deque(jobs)
        while left:
            number = _free_port()
            with processes.running(self.command.filled({"{model}": model.absolute(), "{port}": number})) as process:
                server = _Server(process, number, self.timeout, completions)
                if refusal := server.wait_until_ready():
                    yield from [refusal] * len(left)
                    return
                yield server.outcome(left.popleft())
                while left and process.wait(0) is None:
                    yield server.outcome(left.popleft())


def _completions(model: Path) -> Completions:
    config = load_config(model)
    assert isinstance(config, DecoderConfig)
    return Completions(load_tokenizer(model), config.vocab_size)


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as holder:
        return holder.getsockname()[1]


class _Server:
    """`HTTPConnection` takes no proxy from the environment, and follows no redirect."""

    def __init__(self, process: Process, number: int, timeout: float, completions: Completions) -> None:
        self.process = process
        self.number = number
        self.timeout = timeout
        self.completions = completions

    def wait_until_ready(self) -> Outcome | None:
        """A server that is still loading answers 503. One that has no /health answers 404, which will do."""
        with self._deadline() as is_late:
            while (status := self.process.wait(POLL_SECONDS)) is None:
                with suppress(OSError, HTTPException), closing(self._connection()) as connection:
                    connection.request("GET", "/health")
                    if connection.getresponse().status != HTTPStatus.SERVICE_UNAVAILABLE:
                        return None
        what = f"did not answer within {self.timeout:g} s" if is_late.is_set() else f"{ending_of(status)} as it started"
        return self._ended(what)

    def outcome(self, job: Job) -> Outcome:
        with self._deadline() as is_late:
            try:
                outcome = self._answered(job)
            except (OSError, HTTPException) as error:
                status = self.process.wait(GRACE_SECONDS)
                what = f"broke off its reply ({type(error).__name__})" if status is None else ending_of(status)
                outcome = self._ended(what)
        return self._ended(f"was stopped after {self.timeout:g} s") if is_late.is_set() else outcome

    @contextmanager
    def _deadline(self) -> Iterator[threading.Event]:
        """Ends the server when the time is up. A socket's time-out would let it send a byte now and then for ever."""
        is_late = threading.Event()

        def stop() -> None:
            is_late.set()
            self.process.end()

        timer = threading.Timer(self.timeout, stop)
        timer.start()
        try:
            yield is_late
        finally:
            timer.cancel()

    def _ended(self, what: str) -> Outcome:
        self.process.end()
        printed = bytes(self.process.printed)
        return Outcome(failure(f"the server {what}", last_words(printed)), printed)

    def _answered(self, job: Job) -> Outcome:
        histories, is_batch = read_requests(job.input)
        prompts = [(one.ids[: one.prompt], len(one.ids) - one.prompt) for one in histories]
        bodies = [self.completions.body(prompt, steps) for prompt, steps in prompts]
        batches = [bodies] if is_batch else [[body] for body in bodies]
        fed = []
        try:
            contents = [content for batch in batches for content in self._post(batch)]
            for number, (content, (prompt, steps)) in enumerate(zip(contents, prompts, strict=True)):
                prefix = f"request.{number}." if number else ""
                fed.append(self.completions.save(content, prompt, steps, job.output, prefix))
        except RefzooError as error:
            return Outcome(failure("the server's reply cannot be judged", str(error)), bytes(self.process.printed))
        return Outcome(printed=bytes(self.process.printed), fed=fed)

    def _post(self, bodies: Sequence[bytes]) -> list[bytes]:
        """All are sent before any reply is read, so that the server can batch them."""
        with ExitStack() as stack:
            connections = [stack.enter_context(closing(self._connection())) for _ in bodies]
            for connection, body in zip(connections, bodies, strict=True):
                connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            return [_content(connection) for connection in connections]

    def _connection(self) -> HTTPConnection:
        return HTTPConnection(HOST, self.number, timeout=self.timeout + GRACE_SECONDS)


def _content(connection: HTTPConnection) -> bytes:
    with connection.getresponse() as response:
        content = response.read(MAX_BYTES + 1)  # The JSON parser refuses what is longer.
    require(response.status == HTTPStatus.OK, f"status {response.status}, {content[:300].decode(errors='replace')}")
    return content
