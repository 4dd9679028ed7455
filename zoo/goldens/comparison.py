"""Compares a port with a golden, and says where it first goes wrong and why."""

from collections import Counter
from collections.abc import Mapping
from typing import Unpack

import torch
from torch import Tensor

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.dtypes import DType
from refzoo.ops.errors import RefzooError, require

from ..loading import LoadOptions
from ..model import AnyModel
from .arithmetic import BFLOAT16, FLOAT16, FLOAT32, Arithmetic, parse_arithmetic
from .candidates import read_candidate
from .inputs import IDS_KEY
from .judge import Finding, Judge
from .measures import first_wrong
from .other_tokens import ids_cause, ids_failure, port_ids
from .report import Comparison, some_names
from .routing import is_choices, is_summed
from .stored_golden import read_golden


class CompareOptions(LoadOptions, total=False):
    model: AnyModel | Source | None
    arithmetic: DType | None


def compare(
    golden: Source,
    candidate: Source | Mapping[str, object],
    model: AnyModel | Source | None = None,
    arithmetic: DType | None = None,
    **load_options: Unpack[LoadOptions],
) -> Comparison:
    """`model` is opened from the golden's source unless given. `arithmetic` is float32, float16, bfloat16 or ggml."""
    reference = read_golden(golden)
    stated = None if arithmetic is None else parse_arithmetic(arithmetic)
    port = read_candidate(candidate, reference)
    order = reference.about.order
    tensors = {key: _floating(port.tensors[key]) for key in order if key in port.tensors}
    notes = [port.note] if port.note else []
    summed = [key for key, values in tensors.items() if is_summed(key, values, reference.stored[key].shape)]
    if summed:
        notes.append(some_names("left out, since they are sums over the experts, as in transformers", summed))
        tensors = {key: values for key, values in tensors.items() if key not in summed}
    run_class = reference.about.run_class
    their_ids = port_ids(port.tensors) if run_class.checks_ids else None
    our_ids = list(reference.about.inputs.passes()[""].ids)
    wrong_ids = None if their_ids == our_ids else their_ids
    if their_ids == our_ids:
        notes.append(f"the port's {IDS_KEY} are the golden's")
    if tensors and tensors.keys() <= set(run_class.short_paths):
        notes.append("so few values can pass, or match a cause, by chance; save pool too")

    chosen = stated or port.arithmetic
    if chosen is None:
        computed = {key: values for key, values in tensors.items() if not is_choices(key)}
        chosen = _stored_arithmetic(computed) if computed else FLOAT32
        if len({values.dtype for values in computed.values()}) > 1:
            guess = f"the candidate mixes dtypes, and is taken to compute in {chosen.name}"
            notes.append(f"{guess}; --arithmetic overrides that")

    loaded = None
    try:
        if tensors or wrong_ids is not None:
            loaded = reference.open_model(model, **load_options)
    except RefzooError as error:
        if model is not None or load_options.get("base") is not None:
            raise
        notes.append(f"compared end to end, which is less sharp and finds few causes; give --model to replay ({error})")

    judge = Judge(reference, port, tensors, chosen, notes)
    if wrong_ids is not None:
        line = ids_failure(wrong_ids, our_ids)
        finding = Finding([line], ids_cause(line, wrong_ids, reference.run(loaded) if loaded else None))
        notes.append(line["fault"])
    elif not tensors:
        besides = "" if their_ids is None else f" but {IDS_KEY}"
        cause = f"The candidate has no tensor{besides} in common with the golden, whose names are like {order[0]}."
        finding = Finding([], cause)
    elif loaded:
        finding = judge.by_replay(loaded)
    else:
        finding = judge.end_to_end()

    failure = first_wrong(finding.lines)
    if failure and failure["name"] in tensors and not stated and chosen is FLOAT32 and not is_choices(failure["name"]):
        narrow = _narrower_dtype(tensors[failure["name"]])
        if narrow:
            advice = f"if the port computes in that, state it with --arithmetic {narrow}"
            notes.append(f"its values all fit {narrow}; {advice}")
    compared = {line["name"] for line in finding.lines}
    return Comparison(
        passed=bool(finding.lines) and not failure,
        first_failure=failure["name"] if failure else None,
        likely_cause=finding.cause,
        tensors=finding.lines,
        not_compared=[key for key in order if key not in compared],
        not_in_golden=[key for key in port.tensors if key not in tensors and (key != IDS_KEY or their_ids is None)],
        method="replay" if loaded else "end to end",
        arithmetic=chosen.name,
        notes=notes,
        routing_flips=judge.flips,
    )


def assert_matches(
    golden: Source, candidate: Source | Mapping[str, object], **options: Unpack[CompareOptions]
) -> Comparison:
    """`compare`, for a test: a failure raises `AssertionError` with the report."""
    __tracebackhide__ = True
    report = compare(golden, candidate, **options)
    if not report.passed:
        raise AssertionError(str(report))
    return report


def _floating(values: Tensor) -> Tensor:
    require(not values.is_complex(), "a candidate's tensors must be real numbers")
    return values if values.is_floating_point() and values.itemsize > 1 else values.float()


def _stored_arithmetic(tensors: Mapping[str, Tensor]) -> Arithmetic:
    """That of most tensors; on a tie, the coarsest."""
    counts = Counter(torch.float32 if values.dtype == torch.float64 else values.dtype for values in tensors.values())
    coarsest_first = (BFLOAT16, FLOAT16, FLOAT32)
    return max(coarsest_first, key=lambda arithmetic: counts[arithmetic.dtype])


def _narrower_dtype(values: Tensor) -> str | None:
    """A 16-bit type that holds every value exactly. Zeros fit any type, and show nothing."""
    if not values.any():
        return None
    for arithmetic in (BFLOAT16, FLOAT16):
        rounded = values.to(arithmetic.dtype).to(values.dtype)
        if torch.equal(rounded, values):
            return arithmetic.name
    return None
