"""The comparison with no model. Nothing can be run again, so it cannot follow a port to other experts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from refzoo.goldens.candidates.experts import following, in_our_order, ports_choices
from refzoo.goldens.candidates.logits import as_logits
from refzoo.goldens.candidates.shapes import WHOLE, Overlap, overlap
from refzoo.goldens.record.keys import Trait, choices_key, has_trait, is_choices, logits_key, split_key
from refzoo.goldens.record.measures import by_position
from refzoo.goldens.record.routing import Flip, Route
from refzoo.goldens.record.stored_golden import Golden

from .verdicts import Line, choices_verdict, verdict


@dataclass
class EndToEnd:
    """Judges the tensors in order. From a token that the port routed elsewhere on, the golden's no longer apply."""

    golden: Golden
    tensors: Mapping[str, Tensor]
    limit: Callable[[str, torch.dtype], float]  # from a key and the dtype that the port stored it in
    flips: list[Flip] = field(default_factory=list)
    _followed: dict[str, Route] = field(default_factory=dict)  # where the port shows all its choices
    _horizon: int | None = None  # the first position of this pass that a flip has reached

    def lines(self) -> list[Line]:
        passes = self.golden.about.inputs.passes()
        lines = []
        current = ""
        for key in self.golden.about.order:
            prefix, _ = split_key(key)
            if prefix != current and self._horizon is not None:
                self._horizon = 0 if passes[prefix].start else None
            current = prefix
            if key in self.tensors:
                line = self._verdict(key, len(passes[prefix].ids))
                lines += [line] if line else []
            if is_choices(key) and self._horizon != 0:
                self._follow(key)
        return lines

    def misses_the_result(self, lines: Sequence[Line]) -> bool:
        """Whether flips have left no row of the port's furthest tensor judged, in any pass. A pass would be empty."""
        given = [key for key in self.golden.about.order if key in self.tensors]
        first_pass = [key for key in given if split_key(key)[0] == split_key(given[0])[0]]
        _, furthest = split_key(first_pass[-1])
        return bool(self.flips) and all(split_key(line["name"])[1] != furthest for line in lines)

    def hidden_ties(self, failure: Line) -> list[str]:
        """The routers before a failure that have a near tie which reaches it, and whose choices the port hides."""
        order = self.golden.about.order
        prefix, _ = split_key(failure["name"])
        tokens = len(self.golden.about.inputs.passes()[prefix].ids)
        first = failure.get("from_position") or 0
        has_every_row = self._token_rows(failure["name"], tokens) == range(tokens)
        reaching = slice(first, first + 1) if has_every_row else WHOLE
        routers = [key for key in order[: order.index(failure["name"])] if is_choices(key) and key not in self.tensors]
        return [
            key
            for key in routers
            if split_key(key)[0] == prefix and self.golden.route(key).near_ties(self._tie_limit(key))[reaching].any()
        ]

    def _verdict(self, key: str, tokens: int) -> Line | None:
        """None if a flip has reached all of the tensor. A wrong shape or a NaN fails it even so."""
        given = self.tensors[key]
        rows = None if self._horizon is None else self._token_rows(key, tokens)
        is_reached = rows is not None and (not rows or rows[0] >= (self._horizon or 0))
        before = None if is_reached else self._horizon
        if is_choices(key):
            line = choices_verdict(key, given, self.golden.route(key), self._tie_limit(key), before)
        else:
            limit = self.limit(key, given.dtype)
            line = verdict(key, self.aligned(key), self.golden[key], limit, before, self.golden.about.is_capped)
        return None if is_reached and "fault" not in line else line

    def _token_rows(self, key: str, tokens: int) -> range:
        """The positions that the port's tensor has a row for."""
        ours = self.golden[key]
        found = overlap(key, self.tensors[key], ours.shape)
        if found is None or ours.ndim < 2 or len(by_position(key, ours)) != tokens:
            return range(0)
        return range(tokens)[found.region]

    def aligned(self, key: str) -> Tensor:
        if not has_trait(key, Trait.IN_CHOSEN_ORDER):
            return as_logits(key, self.tensors[key], self.golden[key])
        router = choices_key(key)
        order = None
        if router in self._followed and router in self.tensors:
            is_same = self.golden.route(router).chosen[:, :, None] == self._followed[router].chosen[:, None]
            order = is_same.int().argmax(-1)
        return in_our_order(key, self.tensors[key], self.golden[key], order)

    def _follow(self, key: str) -> None:
        ours = self.golden.route(key)
        found = ports_choices(key, self.tensors[key], ours) if key in self.tensors else self._implied(key, ours)
        theirs = following(ours, found)
        if found and found.region == WHOLE:
            self._followed[key] = theirs
        is_near = theirs.errors() <= self._tie_limit(key)
        for flip in theirs.flips(key, ours.chosen):
            position = flip["position"]
            if is_near[position] and (self._horizon is None or position < self._horizon):
                self.flips.append(flip)
                self._horizon = position

    def _implied(self, key: str, ours: Route) -> Overlap | None:
        """The choices that follow from the port's logits, if it has those."""
        logits = self.tensors.get(logits_key(key))
        found = None if logits is None else overlap(logits_key(key), logits, ours.logits.shape)
        return found and Overlap(found.values.topk(ours.chosen.shape[-1]).indices, found.region)

    def _tie_limit(self, key: str) -> float:
        return self.limit(logits_key(key), torch.float32)
