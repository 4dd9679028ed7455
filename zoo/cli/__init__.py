"""The command line: a thin layer over the public interface. Nothing here imports torch until a command runs."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

import typer

from . import checking, conformance, deciding, files, generating, pooling, training, transcribing
from .printing import BAD_INPUT, StandardOutput, StandardStream, print_error, print_warning

app = typer.Typer(
    help="Reference modules for language, decision and speech models.",
    epilog="Exit status: 0 success, 1 a comparison that failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    files.inspect,
    generating.generate,
    deciding.decide,
    pooling.embed,
    pooling.rerank,
    pooling.classify,
    transcribing.transcribe,
    files.convert,
    files.tiny,
    checking.golden,
    checking.compare,
    conformance.suite,
    conformance.check,
    checking.export,
    checking.vectors,
    training.finetune,
    training.evaluate,
    training.calibrate,
    training.drift,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    with (
        redirect_stdout(StandardOutput(sys.stdout)),
        redirect_stderr(StandardStream(sys.stderr)),
        warnings.catch_warnings(),
    ):
        warnings.showwarning = _show_warning
        try:
            _refuse_nul(arguments or ())
            app(arguments, prog_name="refzoo")
        except OSError as error:
            cause = error.strerror or error
            print_error(f"{error.filename}: {cause}" if error.filename else cause)
            sys.exit(BAD_INPUT)
        except Exception as error:
            # The import waits until here, since it brings torch along.
            from refzoo.ops.errors import RefzooError

            if not isinstance(error, RefzooError):
                raise
            print_error(error)
            sys.exit(BAD_INPUT)


def _show_warning(message: Warning | str, *details: object, **named_details: object) -> None:
    print_warning(message)


def _refuse_nul(arguments: Sequence[str]) -> None:
    """No shell can pass a NUL, but a program that calls `main` can."""
    for argument in arguments:
        if "\0" in argument:
            print_error(f"{argument!r}: an argument cannot hold a NUL")
            sys.exit(BAD_INPUT)
