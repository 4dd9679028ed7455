"""A port's processes: none outlives its use, and only the end of what they print is kept."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import psutil

from refzoo.ops.errors import RefzooError, require

KEPT_BYTES = 2**20
GRACE_SECONDS = 2
ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGQUIT")]


class Process:
    """A command in a process group of its own."""

    def __init__(self, command: Sequence[str]) -> None:
        try:
            self.leader = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise RefzooError(f"{command[0]}: the port could not be started ({error.strerror})") from None
        self.printed = bytearray()
        self._reader = threading.Thread(target=self._read, args=[self.leader.stdout], daemon=True)
        self._reader.start()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read(2**16):
                self.printed += chunk
                del self.printed[:-KEPT_BYTES]

    def wait(self, seconds: float) -> int | None:
        """The exit status, or None if the command is still running."""
        with suppress(subprocess.TimeoutExpired):
            return self.leader.wait(seconds)
        return None

    def end(self) -> None:
        """Asks first, since a wrapper such as `docker run` must pass the signal on."""
        descendants = []  # Some of them may have left the group.
        try:
            if self.leader.poll() is None:
                with suppress(psutil.Error):
                    descendants = psutil.Process(self.leader.pid).children(recursive=True)
                self.leader.terminate()
                self.wait(GRACE_SECONDS)
        finally:
            if sys.platform != "win32":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.leader.pid, signal.SIGKILL)
            for descendant in descendants:
                with suppress(psutil.Error):
                    descendant.kill()
        self.leader.wait()
        self._reader.join(GRACE_SECONDS)


class Processes:
    """Those that are running, in any thread."""

    def __init__(self) -> None:
        self._running: set[Process] = set()
        self._is_closed = False
        self._lock = threading.Lock()

    @contextmanager
    def running(self, command: Sequence[str]) -> Iterator[Process]:
        with self._lock:
            require(not self._is_closed, "the check was interrupted")
            process = Process(command)
            self._running.add(process)
        try:
            yield process
        finally:
            process.end()
            with self._lock:
                self._running.discard(process)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for process in self._running:
                process.end()


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """By default these signals end Python with no cleaning up, and they do not reach a port's own group."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in ENDING_SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
