"""The order in which the causes of a port's first wrong tensor are sought, and what is said if none fits."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from refzoo.goldens.candidates.experts import experts_used, following, ports_choices
from refzoo.goldens.candidates.logits import is_from_a_server
from refzoo.goldens.candidates.reading import Candidate
from refzoo.goldens.candidates.shapes import overlap
from refzoo.goldens.judge.end_to_end import EndToEnd
from refzoo.goldens.judge.replay import Replay
from refzoo.goldens.judge.verdicts import Line, first_wrong
from refzoo.goldens.record.keys import is_choices, logits_key, some_names, split_key
from refzoo.goldens.record.measures import error_of
from refzoo.goldens.record.routing import Route
from refzoo.models import CausalLM

from .diagnosis import Diagnosis
from .explanations import NO_FIT, Cause, Explanation, best_cause
from .hints import overflow_hints, place_hints, state_hints, weight_hints
from .layouts import Layouts
from .wrong_tokens import other_tokens_cause, unseen_tokens_cause, wrong_token_cause

UNRELATED = 5  # standard deviations of the cosine between two random vectors
# Near 1 a probability has a tiny limit, which the number that a mistake gives in its place cannot meet.
LEAST_SHORT_LIMIT = 1e-8


class ReplaySearch:
    """The search for a cause, with the model at hand."""

    def __init__(
        self,
        replay: Replay,
        lines: Sequence[Line],
        port: Candidate,
        earlier_ids: Sequence[int],
        notes: list[str],
    ) -> None:
        """`port` also has the tensors that the golden lacks. The search adds to the `notes`."""
        failure = first_wrong(lines)
        assert failure is not None
        self.failure = failure.copy()
        self.key = failure["name"]
        if self.key in replay.run.short_paths:
            self.failure["limit"] = max(failure["limit"], LEAST_SHORT_LIMIT)
        self.replay = replay
        self.lines = lines
        self.port = port
        self.earlier_ids = earlier_ids
        self.notes = notes

    def cause(self) -> Cause | None:
        with self.port.differences(self.replay.run):
            in_tokens = None if is_choices(self.key) else other_tokens_cause(self.replay, self.failure)
            return in_tokens or self._in_modules()

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(self.replay, self.failure)

    def _in_modules(self) -> Cause | None:
        replay, failure = self.replay, self.failure
        if failure["error"] is None:
            return _misshapen(failure, replay.tensors[self.key], replay.exact[self.key].shape)
        if "fault" in failure:
            return self.diagnosis.overflow_cause() or _not_diagnosed(failure)
        if cause := self._before_router() if is_choices(self.key) else self._in_values():
            return cause
        _note_ties(self.notes, _hidden_ties_before(replay, failure), "a flip that the replay did not find")
        if not is_choices(self.key):
            return None
        return _other_experts(
            failure, replay.tensors, replay.exact_routes[self.key], replay.run.inputs.start_of(self.key)
        )

    def _in_values(self) -> Cause | None:
        replay, failure = self.replay, self.failure
        diagnosis = self.diagnosis
        return (
            unseen_tokens_cause(replay, self.lines, self.earlier_ids)
            or wrong_token_cause(replay, failure)
            or _further_block_cause(replay, failure, self.port.tensors)
            or diagnosis.cause()
            or self._from_fewer_tensors(diagnosis.budget)
            or _unloaded_head_cause(replay, failure)
        )

    def _from_fewer_tensors(self, budget: float) -> Cause | None:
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

    def hints(self) -> str:
        """What to say where there is no cause."""
        if is_from_a_server(self.replay.tensors[self.key]):
            return f"{NO_FIT} from a server's few log-probabilities; compare the failed cases with those that pass."
        advice = f"{NO_FIT}; check this step's code, and that the port loads the same weights."
        if self.diagnosis.budget <= 0:
            advice = f"{NO_FIT} among those tried; a shorter input would leave time for all."
        if self.diagnosis.is_wide:
            advice = f"{NO_FIT} in the places tried; give more of the port's tensors to narrow the search."
        run = self.replay.run
        exact = self.replay.exact[self.key]
        hints = (
            *place_hints(self.failure, self.replay.given(self.key, exact), exact, run.inputs.start_of(self.key)),
            *weight_hints(run, self.lines, self.failure),
            *state_hints(self.key),
        )
        return " ".join((advice, *hints))

    def _before_router(self) -> Cause | None:
        """Many mistakes give the same few choices, so the cause is sought in the next wrong tensor."""
        later = first_wrong(line for line in self.lines if not is_choices(line["name"]))
        if logits_key(self.key) in self.replay.tensors or later is None or "fault" in later:
            return None
        if split_key(later["name"])[0] != split_key(self.key)[0]:
            return None
        return Diagnosis(self.replay, later).cause()


class EndToEndSearch:
    """The search for a cause without the model, from the values alone."""

    def __init__(self, judged: EndToEnd, lines: Sequence[Line], notes: list[str]) -> None:
        failure = first_wrong(lines)
        assert failure is not None
        self.failure = failure
        self.key = failure["name"]
        self.judged = judged
        self.golden = judged.golden
        self.start = self.golden.about.inputs.start_of(self.key)
        self.notes = notes

    def cause(self) -> Cause | None:
        judged, failure, key = self.judged, self.failure, self.key
        if "fault" in failure:
            return _misshapen(failure, judged.tensors[key], self.golden[key].shape)
        _note_ties(
            self.notes, judged.hidden_ties(failure), "a routing flip, which cannot be followed without the model"
        )
        if is_choices(key):
            return _other_experts(failure, judged.tensors, self.golden.route(key), self.start)
        if key in self.golden.about.run_class.short_paths:
            return None
        layouts = Layouts(failure, judged.aligned(key), self.golden[key])
        return best_cause([*layouts.definite(None), *self._twins(), *layouts.general(self.start)], failure)

    def hints(self) -> str:
        advice = f"{NO_FIT} from the values alone; give the model, so that the step can be replayed."
        places = place_hints(self.failure, self.judged.aligned(self.key), self.golden[self.key], self.start)
        return " ".join((advice, *places))

    def _twins(self) -> Iterator[Explanation]:
        """How near each other tensor of the golden is to the port's."""
        given = self.judged.tensors[self.key]
        for other in self.golden.about.order:
            stored = self.golden.stored[other]
            if other != self.key and not is_choices(other) and stored.numel == given.numel():
                error = error_of(other, given.reshape(stored.shape), self.golden[other])
                yield Explanation(f"another tensor in its place: it equals {other}", error)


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


def _further_block_cause(replay: Replay, failure: Line, port_tensors: Mapping[str, Tensor]) -> Cause | None:
    """Whether the failing tensor is right if it goes on from the port's output of a block after our last."""
    if not replay.run.blocks:
        return None
    prefix, _ = split_key(failure["name"])
    last_block = prefix + list(replay.run.blocks)[-1]
    stack, _, number = last_block.rpartition(".")
    further = port_tensors.get(f"{stack}.{int(number) + 1}") if number.isdigit() else None
    if further is None or not further.is_floating_point() or failure["name"] == last_block:
        return None
    lines = Replay(replay.run, {**replay.tensors, last_block: further}, replay.arithmetic).judge()
    if not any(line["passed"] and line["name"] == failure["name"] for line in lines):
        return None
    return "This matches one block too many, as when a multi-token prediction (MTP) block is counted as a layer."


def _unloaded_head_cause(replay: Replay, failure: Line) -> Cause | None:
    """Whether the logits of a tied model are unrelated to ours, though the residual stream is right."""
    run = replay.run
    key = failure["name"]
    prefix, path = split_key(key)
    if not (isinstance(run.module, CausalLM) and run.module.config.tie_word_embeddings and path == run.logits_path):
        return None
    streams = [*list(run.blocks)[-1:], "model.norm"]
    found = overlap(key, replay.tensors[key], replay.exact[key].shape)
    if found is None or not any(prefix + stream in replay.tensors for stream in streams):
        return None
    ours = replay.exact[key][found.region]
    cosines = torch.cosine_similarity(found.values.to(ours), ours, -1)
    if cosines.abs().max() > min(0.5, UNRELATED / ours.shape[-1] ** 0.5):
        return None
    cause = "an output matrix that was never loaded: this model's is tied to its embedding"
    return f"This matches {cause}. It could only be checked that the logits are unrelated to ours."


def other_count_cause(key: str, given: Tensor, shape: torch.Size) -> Cause | None:
    used = experts_used(key, given, shape)
    if used is None or used == shape[1]:
        return None
    return f"This matches a top-k of {used} in the router, in place of {shape[1]}."
