"""The command line: a thin layer over the public interface. Nothing here imports torch until a command runs."""

import io
import sys
import warnings

import typer

from . import checking, conformance, deciding, files, generating, pooling, training, transcribing
from .printing import BAD_INPUT, print_error, print_warning, write

app = typer.Typer(
    help="Run, convert and fine-tune models with readable PyTorch code, and test your own implementation against it.",
    epilog="Exit status: 0 success, 1 a comparison or a check failed, 2 bad input.",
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # Windows would use its code page.
    output = sys.stdout
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_warning(message)
        try:
            app(arguments, prog_name="refzoo")
        except SystemExit as exit:
            if not isinstance(exit.__context__, BrokenPipeError):
                raise
            # Typer met a closed pipe while it printed help or a usage error, and would exit with 1.
            write(output, "")
            sys.exit(0 if "--help" in (arguments or sys.argv) else BAD_INPUT)
        except OSError as error:
            cause = error.strerror or error
            print_error(f"{error.filename}: {cause}" if error.filename else cause)
            sys.exit(BAD_INPUT)
        except Exception as error:
            # This import loads torch, so it waits until a command has failed.
            from refzoo.ops.errors import RefzooError

            if not isinstance(error, RefzooError):
                raise
            print_error(error)
            sys.exit(BAD_INPUT)
