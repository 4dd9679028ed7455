"""Compares a port with a golden, and says where it first goes wrong and why."""

from collections.abc import Callable
from typing import Unpack

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.dtypes import DType

from ..hooks import Patterns
from ..loading import LoadOptions
from ..model import AnyModel
from .arithmetic import parse_arithmetic, parse_cache_type
from .candidates import GivenCandidate, read_candidate
from .comparing import Comparing, Terms
from .demands import Tolerance, required_names, tolerances
from .names import Names, read_names
from .report import Comparison
from .stored_golden import lacks_encoder, read_golden


class CompareOptions(LoadOptions, total=False):
    model: AnyModel | Source | None
    arithmetic: DType | None
    cache_type: DType | None
    require: Patterns | None
    require_replay: bool
    tolerance: Tolerance | None
    names: Names | None
    explain: bool
    encoder: bool


def compare(
    golden: Source,
    candidate: GivenCandidate,
    model: AnyModel | Source | None = None,
    arithmetic: DType | None = None,
    *,
    cache_type: DType | None = None,
    require: Patterns | None = None,
    require_replay: bool = False,
    tolerance: Tolerance | None = None,
    names: Names | None = None,
    explain: bool = True,
    on_verdict: Callable[[str], object] | None = None,
    encoder: bool = True,
    **load_options: Unpack[LoadOptions],
) -> Comparison:
    """`model` is by default the golden's. `arithmetic` is float32, float16, bfloat16, ggml or int8.

    The comparison fails without the tensors that match `require`, and with `require_replay` if it had no model.
    `tolerance` maps patterns to limits, and `names` the port's names to the golden's. `on_verdict` gets the
    report's first line before the search for a cause, which `explain=False` leaves out.
    """
    reference = read_golden(golden)
    if not encoder or lacks_encoder(model):
        reference = reference.about.run_class.for_decoder(reference)
    order = reference.about.order
    terms = Terms(
        arithmetic=None if arithmetic is None else parse_arithmetic(arithmetic),
        cache=parse_cache_type(cache_type),
        required=required_names(require, order),
        requires_replay=require_replay,
        tolerances=tolerances(tolerance, order),
        names=read_names(names),
    )
    port = read_candidate(candidate, reference)
    is_named = model is not None or load_options.get("base") is not None
    comparing = Comparing(
        reference, port, terms, lambda: reference.open_model(model, encoder, **load_options), is_named
    )
    report = comparing.verdict()
    if on_verdict:
        on_verdict(report.headline())
    if explain:
        comparing.explain(report)
    return report


def assert_matches(golden: Source, candidate: GivenCandidate, **options: Unpack[CompareOptions]) -> Comparison:
    """`compare`, for a test: a failure raises `AssertionError` with the report."""
    __tracebackhide__ = True
    report = compare(golden, candidate, **options)
    if not report.passed:
        raise AssertionError(str(report))
    return report
