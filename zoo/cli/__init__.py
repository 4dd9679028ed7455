"""The command line: a thin layer over the public interface. Nothing here imports torch until a command runs."""

import io
import sys
import warnings
from typing import Any

import typer

from . import checking, files, running, training

app = typer.Typer(
    help="Reference modules for Qwen3, Llama, Decision 2.0 and Cohere Transcribe.",
    epilog="Exit status: 0 success, 1 a comparison that failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    files.inspect,
    running.generate,
    running.decide,
    running.transcribe,
    files.convert,
    files.tiny,
    checking.golden,
    checking.compare,
    checking.export,
    checking.vectors,
    training.finetune,
    training.evaluate,
    training.calibrate,
    training.drift,
):
    app.command()(command)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # Windows would use its code page in a pipe
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="refzoo")
        except Exception as error:
            from refzoo.ops.errors import RefzooError

            if not isinstance(error, RefzooError):
                raise
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
