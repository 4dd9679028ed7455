"""Commands for the conformance suite."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import refzoo

from .checking import Arithmetic, CacheType, Explain, Tolerance, parse_tolerances
from .common import Json
from .printing import COMPARISON_FAILED, show, show_written


def suite(
    out: Annotated[Path, Argument(help="The folder to write.")],
    architecture: Annotated[
        list[str] | None, Option(help="One that `refzoo tiny` knows. May be repeated. By default, all.")
    ] = None,
    seed: int = 0,
    as_json: Json = False,
) -> None:
    """Write tiny models, with inputs and goldens, that reach the usual bugs of ports."""
    show_written(as_json, refzoo.suite(out, architecture or None, seed))


def check(
    suite_folder: Annotated[Path, Argument(metavar="SUITE", help="A folder from `refzoo suite`.")],
    run: Annotated[str, Option(help="The port's command, as 'my_port {model} {input} {output}'.")],
    model_format: Annotated[str, Option("--format", help="What the port loads: gguf or folder.")] = "gguf",
    only: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="The cases to run, as 'length-*'. May be repeated.")
    ] = None,
    junit: Annotated[Path | None, Option(help="Write the results to this file too, as JUnit XML.")] = None,
    arithmetic: Arithmetic = None,
    cache_type: CacheType = None,
    tolerance: Tolerance = None,
    explain: Explain = True,
    timeout: Annotated[float, Option(help="The seconds that the port may take for one case.")] = 600,
    keep: Annotated[Path | None, Option(help="Keep the port's outputs for the failed cases in this folder.")] = None,
    as_json: Json = False,
) -> None:
    """Run a port over a suite, and say which cases it gets right."""
    results = refzoo.check(
        suite_folder,
        run,
        format=model_format,
        only=only or None,
        junit=junit,
        arithmetic=arithmetic,
        cache_type=cache_type,
        tolerance=parse_tolerances(tolerance),
        explain=explain,
        timeout=timeout,
        keep=keep,
    )
    show(as_json, results)
    if not results.passed:
        raise Exit(COMPARISON_FAILED)
