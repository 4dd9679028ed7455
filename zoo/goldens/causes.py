"""The order in which the causes of a port's first wrong tensor are sought, and what is said if none fits."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .diagnosis import Diagnosis
from .end_to_end import EndToEnd
from .explanations import FIT, NO_FIT, best_cause
from .further_blocks import further_block_cause
from .hints import overflow_hints, place_hints, state_hints, weight_hints
from .layouts import Layouts
from .measures import Line, first_wrong
from .other_tokens import other_tokens_cause
from .replay import Replay
from .report import some_names
from .routing import Route, following, is_choices, logits_key, other_count_cause, ports_choices
from .runs import split_key
from .unloaded_head import unloaded_head_cause
from .wrong_tokens import unseen_tokens_cause, wrong_token_cause

# Near 1 a probability has a tiny limit, which the number that a mistake gives in its place cannot meet.
LEAST_SHORT_LIMIT = 1e-8


class Causes:
    def __init__(
        self,
        replay: Replay,
        lines: Sequence[Line],
        port_tensors: Mapping[str, Tensor],
        earlier_ids: Sequence[int],
        notes: list[str],
    ) -> None:
        """`port_tensors` has those too that the golden lacks. The search adds to the `notes`."""
        failure = first_wrong(lines)
        assert failure is not None
        self.failure = failure.copy()
        self.key = failure["name"]
        if self.key in replay.run.short_paths:
            self.failure["limit"] = max(failure["limit"], LEAST_SHORT_LIMIT)
        self.replay = replay
        self.lines = lines
        self.port_tensors = port_tensors
        self.earlier_ids = earlier_ids
        self.notes = notes

    def of_first_failure(self) -> str:
        cause = None if is_choices(self.key) else other_tokens_cause(self.replay, self.failure)
        cause = cause or self._in_modules()
        if not cause.startswith(FIT) and "fault" not in self.failure:
            routers = _hidden_ties_before(self.replay, self.failure)
            _note_ties(self.notes, routers, "a flip that the replay did not find")
        return cause

    def _in_modules(self) -> str:
        replay, failure = self.replay, self.failure
        if failure["error"] is None:
            return _misshapen(failure, replay.tensors[self.key], replay.exact[self.key].shape)
        if is_choices(self.key):
            start = replay.run.inputs.start_of(self.key)
            return self._before_router() or _other_experts(
                failure, replay.tensors, replay.exact_routes[self.key], start
            )
        if "fault" in failure:
            return Diagnosis(replay, failure).overflow_cause() or _not_diagnosed(failure)
        diagnosis = Diagnosis(replay, failure)
        return (
            unseen_tokens_cause(replay, self.lines, self.earlier_ids)
            or wrong_token_cause(replay, failure)
            or further_block_cause(replay, failure, self.port_tensors)
            or diagnosis.cause()
            or self._from_fewer_tensors(diagnosis.budget)
            or unloaded_head_cause(replay, failure)
            or self._hints(diagnosis)
        )

    def _from_fewer_tensors(self, budget: float) -> str | None:
        """A port's inner tensors may hold other things than ours, and so hide a mistake that its outputs show."""
        for tensors in self._coarser_views() if budget > 0 else ():
            replay = Replay(self.replay.run, tensors, self.replay.arithmetic, self.replay.tolerances)
            failure = first_wrong(replay.judge())
            if failure is None or "fault" in failure or is_choices(failure["name"]):
                continue
            if cause := Diagnosis(replay, failure, budget).cause():
                return cause
        return None

    def _coarser_views(self) -> Iterator[dict[str, Tensor]]:
        """The port's tensors without those inside the failing one's half of its block, and then inside the block."""
        _, path = split_key(self.key)
        block = next((block for block in self.replay.run.blocks if path.startswith(f"{block}.")), None)
        if block is None:
            return
        half = ".".join(path.split(".")[: block.count(".") + 2])
        prefix, _ = split_key(self.key)
        order = self.replay.order
        until_block_end = order[order.index(self.key) : order.index(prefix + block) + 1]
        seen = len(self.replay.tensors)
        for parent in (half, block):
            inside = [key for key in order if split_key(key)[1].startswith(f"{parent}.")]
            # The last module of a half, such as o_proj, gives the half's own output.
            last = split_key(inside[-1])[1] if inside and parent == half else ""
            left_out = {key for key in inside if split_key(key)[1] != last or key == self.key}
            tensors = {key: values for key, values in self.replay.tensors.items() if key not in left_out}
            has_later_tensor = parent == block or any(key in tensors for key in until_block_end)
            if self.key in left_out and has_later_tensor and 0 < len(tensors) < seen:
                seen = len(tensors)
                yield tensors

    def _hints(self, diagnosis: Diagnosis) -> str:
        advice = f"{NO_FIT}; check this step's code, and that the port loads the same weights."
        if diagnosis.budget <= 0:
            advice = f"{NO_FIT} among those tried; a shorter input would leave time for all."
        if diagnosis.is_wide:
            advice = f"{NO_FIT} in the places tried; give more of the port's tensors to narrow the search."
        run = self.replay.run
        exact = self.replay.exact[self.key]
        hints = (
            *place_hints(self.failure, self.replay.given(self.key, exact), exact, run.inputs.start_of(self.key)),
            *weight_hints(run, self.lines, self.failure),
            *state_hints(self.key),
        )
        return " ".join((advice, *hints))

    def _before_router(self) -> str | None:
        """Many mistakes give the same few choices, so the cause is sought in the next wrong tensor."""
        later = first_wrong(line for line in self.lines if not is_choices(line["name"]))
        if logits_key(self.key) in self.replay.tensors or later is None or "fault" in later:
            return None
        if split_key(later["name"])[0] != split_key(self.key)[0]:
            return None
        return Diagnosis(self.replay, later).cause()


def cause_without_model(judged: EndToEnd, failure: Line, notes: list[str]) -> str:
    golden = judged.golden
    key = failure["name"]
    start = golden.about.inputs.start_of(key)
    if "fault" in failure:
        return _misshapen(failure, judged.tensors[key], golden[key].shape)
    _note_ties(notes, judged.hidden_ties(failure), "a routing flip, which cannot be followed without the model")
    if is_choices(key):
        return _other_experts(failure, judged.tensors, golden.route(key), start)
    if key not in golden.about.run_class.short_paths:
        layouts = Layouts(failure, judged.aligned(key), golden[key])
        if cause := best_cause([*layouts.definite(None), *judged.twins(key), *layouts.general(start)], failure):
            return cause
    advice = f"{NO_FIT} from the values alone; give the model, so that the step can be replayed."
    return " ".join((advice, *place_hints(failure, judged.aligned(key), golden[key], start)))


def _misshapen(failure: Line, given: Tensor, shape: torch.Size) -> str:
    return other_count_cause(failure["name"], given, shape) or _not_diagnosed(failure)


def _not_diagnosed(failure: Line) -> str:
    return " ".join((f"No mistake was tried, since {failure['fault']}.", *overflow_hints(failure)))


def _other_experts(failure: Line, tensors: Mapping[str, Tensor], ours: Route, start: int) -> str:
    key, position = failure["name"], failure["position"]
    theirs = following(ours, ports_choices(key, tensors[key], ours)).chosen[position]
    best = ours.logits[position].topk(len(theirs)).indices
    cause = f"At position {start + position} the port chose the experts {sorted(theirs.tolist())}"
    cause += f" in place of {sorted(best.tolist())}, and a gap of {failure['max_abs']:.2g} is no near tie"
    advice = "check its top-k" if logits_key(key) in tensors else f"save {logits_key(key)} too"
    return f"{cause}; {advice}."


def _note_ties(notes: list[str], routers: list[str], flip: str) -> None:
    if routers:
        title = f"the failure may be {flip}; to tell, save the choices of these routers, which have a near tie there"
        notes.append(some_names(title, routers))


def _hidden_ties_before(replay: Replay, failure: Line) -> list[str]:
    """The routers since the port's last block output that have a near tie at the first wrong token."""
    prefix, _ = split_key(failure["name"])
    ties = replay.hidden_ties(replay.exact_routes)
    position = failure.get("from_position") or 0
    routers: list[str] = []
    for key in replay.order[: replay.order.index(failure["name"])]:
        own_prefix, path = split_key(key)
        if key in replay.tensors and path in replay.run.blocks:
            routers.clear()
        elif own_prefix == prefix and key in ties and ties[key][position : position + 1].any():
            routers.append(key)
    return routers
