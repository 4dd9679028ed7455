"""Compares a port with a golden, and says where it first goes wrong and why."""

from collections.abc import Callable
from typing import Any, Unpack

from refzoo.load_options import LoadOptions
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.dtypes import DType
from refzoo.model import AnyModel
from refzoo.patterns import Patterns

from .candidates.names import Names, read_names
from .comparing import Comparing, Terms
from .judge.report import Comparison
from .judge.scope import Tolerance, required_names, tolerances
from .opening import GivenCandidate, read_candidate
from .record.arithmetic import parse_arithmetic, parse_cache_type
from .record.stored_golden import lacks_encoder, read_golden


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
    **load_options: Unpack[LoadOptions],
) -> Comparison:
    """`model` is by default the golden's. `arithmetic` is float32, float16, bfloat16, ggml or int8.

    The comparison fails without the tensors that match `require`, and with `require_replay` if it had no model.
    `tolerance` maps patterns to limits, and `names` the port's names to the golden's. `on_verdict` gets the
    report's first line before the search for a cause, which `explain=False` leaves out.
    """
    reference = read_golden(golden)
    if not load_options.get("encoder", True) or lacks_encoder(model):
        reference = reference.for_decoder()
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
    comparing = Comparing(reference, port, terms, lambda: reference.open_model(model, **load_options), is_named)
    report = comparing.verdict()
    if on_verdict:
        on_verdict(report.headline())
    if explain:
        comparing.explain(report)
    return report


def assert_matches(golden: Source, candidate: GivenCandidate, **options: Any) -> Comparison:
    """`compare`, for a test: a failure raises `AssertionError` with the report."""
    __tracebackhide__ = True
    report = compare(golden, candidate, **options)
    if not report.passed:
        raise AssertionError(str(report))
    return report
