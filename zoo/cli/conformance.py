"""Commands for the conformance suite."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import refzoo

from .checking import Arithmetic, CacheType, Explain, Tolerance, parse_tolerances
from .common import Json
from .printing import COMPARISON_FAILED, show, show_written


def suite(
    out: Annotated[Path, Argument(help="Folder to write the test suite to.")],
    architecture: Annotated[
        list[str] | None, Option(help="Model type to include, such as qwen3. Repeatable. Default: all.")
    ] = None,
    seed: Annotated[int, Option(help="Random seed for the test cases.")] = 0,
    quant: Annotated[
        str | None, Option(help="Type of the models' matrices, such as f16 or q8_0, for runtimes that take no F32.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a test suite for your implementation.

    It has tiny models, inputs and reference outputs that expose common porting bugs. Run it with `refzoo check`."""
    show_written(as_json, refzoo.suite(out, architecture or None, seed, quant=quant))


def check(
    suite_folder: Annotated[Path, Argument(metavar="SUITE", help="A folder written by `refzoo suite`.")],
    run: Annotated[
        str | None,
        Option(help="Command that runs your implementation on one case, as in 'my_port {model} {input} {output}'."),
    ] = None,
    serve: Annotated[
        str | None,
        Option(help="Command that starts your OpenAI-style server, as in 'llama-server -m {model} --port {port}'."),
    ] = None,
    model_format: Annotated[
        str, Option("--format", help="Model format that your implementation loads: gguf or folder.")
    ] = "gguf",
    only: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Run only the cases that match, such as 'length-*'. Repeatable."),
    ] = None,
    skip: Annotated[list[str] | None, Option(metavar="PATTERN", help="Skip the cases that match. Repeatable.")] = None,
    known_failures: Annotated[
        Path | None, Option(metavar="FILE", help="File of the cases that may fail, with a name or a pattern per line.")
    ] = None,
    features: Annotated[
        list[str] | None, Option(metavar="NAME", help="An optional feature that your implementation has: rollback.")
    ] = None,
    jobs: Annotated[int, Option(help="Number of cases, or of servers, to run at a time.")] = 1,
    junit: Annotated[Path | None, Option(help="Also write the results to this JUnit XML file.")] = None,
    arithmetic: Arithmetic = None,
    cache_type: CacheType = None,
    tolerance: Tolerance = None,
    explain: Explain = True,
    timeout: Annotated[float, Option(help="Time limit for each case, in seconds.")] = 600,
    keep: Annotated[
        Path | None, Option(help="Save your implementation's outputs for the failed cases in this folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run your implementation on a test suite.

    It reports which cases pass, and the likely cause of a failure."""
    results = refzoo.check(
        suite_folder,
        run,
        format=model_format,
        only=only or None,
        junit=junit,
        serve=serve,
        skip=skip,
        known_failures=known_failures,
        features=features or (),
        jobs=jobs,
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
