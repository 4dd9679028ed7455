"""Compares a port with a golden, and says where it first goes wrong and why."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from refzoo.loaders.sources import Source
from refzoo.ops.errors import RefzooError, require

from ..model import Model
from .arithmetic import ARITHMETICS, Arithmetic, parse_arithmetic
from .candidates import Candidate, read_candidate
from .diagnosis import NO_FIT, Diagnosis, best_cause, layout_causes
from .golden_file import Golden, read_golden
from .measures import limit_of, verdict
from .replay import Replay
from .report import Comparison
from .runs import split_key

Lines = list[dict[str, Any]]
LOGITS = {"text": "lm_head", "speech": "proj_out"}


def compare(
    golden: Source,
    candidate: Source | Mapping[str, Any],
    model: Model | Source | None = None,
    arithmetic: str | torch.dtype | None = None,
    **load_options: Any,
) -> Comparison:
    """`model` is opened from the golden's source unless given. `arithmetic` is float32, float16, bfloat16 or ggml."""
    reference, stated = read_golden(golden), None if arithmetic is None else parse_arithmetic(arithmetic)
    port = read_candidate(candidate, reference)
    tensors = {key: _floating(port.tensors[key]) for key in reference.order if key in port.tensors}
    chosen = stated or port.arithmetic or _stored_arithmetic(tensors)
    notes, loaded = [port.note] * bool(port.note), None
    if not (stated or port.arithmetic) and len({values.dtype for values in tensors.values()}) > 1:
        notes.append(
            f"the candidate mixes dtypes, and is taken to compute in {chosen.name}; --arithmetic overrides that"
        )
    try:
        loaded = reference.open_model(model, **load_options) if tensors else None
    except RefzooError as error:
        if model is not None:
            raise
        notes.append(f"compared end to end, which is less sharp and finds few causes; give --model to replay ({error})")

    lines: Lines
    cause: str | None
    if not tensors:
        lines, cause = (
            [],
            f"The candidate has no tensor in common with the golden, whose names are like {reference.order[0]}.",
        )
    elif loaded:
        lines, cause = _replayed(reference, loaded, port, tensors, chosen, notes)
    else:
        lines, cause = _end_to_end(reference, tensors, chosen, notes)
    failure, compared = _first_failure(lines), {line["name"] for line in lines}
    if failure and not stated and chosen.name == "float32" and (narrow := _narrower_dtype(tensors[failure["name"]])):
        notes.append(f"its values all fit {narrow}; if the port computes in that, state it with --arithmetic {narrow}")
    return Comparison(
        passed=bool(lines) and not failure,
        first_failure=failure and failure["name"],
        likely_cause=cause,
        tensors=lines,
        not_compared=[key for key in reference.order if key not in compared],
        not_in_golden=[key for key in port.tensors if key not in tensors],
        method="replay" if loaded else "end to end",
        arithmetic=chosen.name,
        notes=notes,
    )


def assert_matches(golden: Source, candidate: Source | Mapping[str, Any], **options: Any) -> Comparison:
    """`compare`, for a test: a failure raises `AssertionError` with the report."""
    __tracebackhide__ = True
    report = compare(golden, candidate, **options)
    if not report["passed"]:
        raise AssertionError(str(report))
    return report


def _floating(values: Tensor) -> Tensor:
    require(not values.is_complex(), "a candidate's tensors must be real numbers")
    return values if values.is_floating_point() and values.itemsize > 1 else values.float()


def _stored_arithmetic(tensors: Mapping[str, Tensor]) -> Arithmetic:
    """That of most tensors; on a tie, the coarsest."""
    counts = Counter(torch.float32 if values.dtype == torch.float64 else values.dtype for values in tensors.values())
    return max((ARITHMETICS[name] for name in ("bfloat16", "float16", "float32")), key=lambda kind: counts[kind.dtype])


def _narrower_dtype(values: Tensor) -> str | None:
    fitting = (
        name
        for name in ("bfloat16", "float16")
        if torch.equal(values.to(ARITHMETICS[name].dtype).to(values.dtype), values)
    )
    return next(fitting, None) if values.any() else None


def _first_failure(lines: Lines) -> dict[str, Any] | None:
    return next((line for line in lines if not line["passed"]), None)


def _fault(failure: dict[str, Any]) -> str:
    return f"No mistake was tried, since {failure['fault']}."


def _replayed(
    golden: Golden, model: Model, port: Candidate, tensors: dict[str, Tensor], arithmetic: Arithmetic, notes: list[str]
) -> tuple[Lines, str | None]:
    def attempt(**changes: Any) -> tuple[Replay, Lines]:
        replay = Replay(golden.run(model, **changes), tensors, arithmetic)
        with port.differences(replay.run):
            return replay, replay.judge()

    replay, lines = attempt()
    while (failure := _first_failure(lines)) and (
        other := _other_token(golden, replay.run.inputs, tensors, failure, arithmetic)
    ):
        step, tokens = other
        again, new_lines = attempt(token_ids=tokens)
        if not new_lines[lines.index(failure)]["passed"]:
            break
        notes.append(f"the port fed token {tokens[step]} into step {step}, after a near tie, so the replay did too")
        replay, lines = again, new_lines
    if not failure or "fault" in failure:
        return lines, _fault(failure) if failure else None
    with port.differences(replay.run):
        return lines, Diagnosis(replay, failure).cause()


def _logits_before(golden: Golden, step: int) -> str:
    return (f"step.{step - 1}." if step else "") + LOGITS[golden.about["task"]]


def _other_token(
    golden: Golden,
    inputs: dict[str, Any],
    tensors: Mapping[str, Tensor],
    failure: dict[str, Any],
    arithmetic: Arithmetic,
) -> tuple[int, list[int]] | None:
    """Where a failing step follows a near tie: its number, and the tokens with the port's likely choice in place."""
    prefix = split_key(failure["name"])[0]
    if not prefix.startswith("step."):
        return None
    step, tokens = int(prefix.split(".")[1]), list(inputs["token_ids"])
    before = _logits_before(golden, step)
    choice = tokens[step]
    if before in tensors:  # these logits passed, so whatever they prefer is within rounding of the best
        choice = int(tensors[before].flatten()[-golden.stored[before].shape[-1] :].argmax())
    elif before in golden.stored:
        reach = 2 * math.sqrt(
            _end_to_end_limit(golden, before, arithmetic, torch.float32) * float(golden[before][-1].square().mean())
        )
        choice = inputs["runners_up"][step] if inputs["leads"][step] <= reach else choice
    return None if choice == tokens[step] else (step, [*tokens[:step], choice, *tokens[step + 1 :]])


def _end_to_end_limit(golden: Golden, key: str, arithmetic: Arithmetic, stored: torch.dtype) -> float:
    index, noise = golden.order.index(key), golden.about["noise"]
    measured = noise[arithmetic.name][index]
    # Where the reference overflows float16 and the port does not, bfloat16's noise is an upper bound.
    measured = noise["bfloat16"][index] if measured is None else measured
    return limit_of(measured or 0.0, arithmetic, stored, math.prod(golden.stored[key].shape[-1:]))


def _end_to_end(
    golden: Golden, tensors: dict[str, Tensor], arithmetic: Arithmetic, notes: list[str]
) -> tuple[Lines, str | None]:
    lines = [
        verdict(key, values, golden[key], _end_to_end_limit(golden, key, arithmetic, values.dtype))
        for key, values in tensors.items()
    ]
    if not (failure := _first_failure(lines)):
        return lines, None
    key = failure["name"]
    other = _other_token(golden, golden.inputs, tensors, failure, arithmetic)
    if other and _logits_before(golden, other[0]) in tensors and not any("fault" in line for line in lines):
        notes.append(
            f"the port chose another token before step {other[0]}, after a near tie, so the comparison ends there"
        )
        return [line for line in lines[: lines.index(failure)] if split_key(line["name"])[0] != split_key(key)[0]], None
    if "fault" in failure:
        return lines, _fault(failure)
    cause = best_cause(layout_causes(key, tensors[key], golden[key], None), failure)
    return lines, cause or f"{NO_FIT} from the values alone; give the model, so that the step can be replayed."
