"""Finds the experts that a port chose at near ties, where it saved only what follows from them.

A wrong row of a tensor is tried with each other choice that the routers before it could make within their error.
Each trial serves all wrong rows at once. A choice is kept only if its row ends within the limit.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from refzoo.goldens.candidates.shapes import WHOLE, overlap
from refzoo.goldens.record.inputs import STEPS
from refzoo.goldens.record.keys import is_choices, split_key
from refzoo.goldens.record.measures import position_errors

from .replay import Guesses, Replay
from .verdicts import Line

MOST_TRIALS = 100  # Each is a run of the whole model.
PROGRESS = 0.9  # A choice is taken up if it leaves less than this share of its row's error.


class TensorRow(NamedTuple):
    key: str
    number: int


class Guess(NamedTuple):
    key: str
    position: int
    experts: Tensor


def hidden_flips(replay: Replay, lines: Sequence[Line]) -> Guesses:
    """`lines` are the replay's verdicts."""
    if not replay.hidden_ties(replay.exact_routes):
        return {}
    with replay.exactly():
        return _Search(replay, lines).guesses()


class _Search:
    def __init__(self, replay: Replay, lines: Sequence[Line]) -> None:
        self.replay = replay
        self.limits = {line["name"]: line["limit"] for line in lines if "fault" not in line}
        self.trials = 0
        self.taken: list[tuple[TensorRow, Guess]] = []

    def guesses(self) -> Guesses:
        errors = self._errors({})
        while self.trials < MOST_TRIALS:
            better = self._best(dict(self._candidates(errors)), errors)
            if not better:
                break
            self.taken += better.items()
            errors = self._errors({})
        accepted = [guess for row, guess in self.taken if errors[row.key][row.number] <= self.limits[row.key]]
        return _by_router(accepted)

    def _best(
        self, candidates: Mapping[TensorRow, Sequence[Guess]], errors: Mapping[str, Tensor]
    ) -> dict[TensorRow, Guess]:
        """For each row that any of its candidates improves, the best."""
        best = {}
        least = {row: PROGRESS * float(errors[row.key][row.number]) for row in candidates}
        most_candidates = max(map(len, candidates.values()), default=0)
        for rank in range(min(most_candidates, MOST_TRIALS - self.trials)):
            tried = {row: guesses[rank] for row, guesses in candidates.items() if rank < len(guesses)}
            left = self._errors(tried)
            for row, guess in tried.items():
                error = float(left[row.key][row.number])
                if error < least[row]:
                    least[row] = error
                    best[row] = guess
        return best

    def _errors(self, tried: Mapping[TensorRow, Guess]) -> dict[str, Tensor]:
        """Each row's error, in each of the candidate's tensors."""
        errors = {}

        def measure(key: str, output: Tensor, forced: Tensor) -> None:
            if key in self.limits and not is_choices(key):
                found = overlap(key, self.replay.given(key, output), output.shape)
                assert found is not None
                errors[key] = position_errors(key, found.values, output[found.region])

        self.trials += 1
        guesses = _by_router([*(guess for _, guess in self.taken), *tried.values()])
        self.replay.trace(measure, guesses=guesses)
        return errors

    def _candidates(self, errors: Mapping[str, Tensor]) -> Iterator[tuple[TensorRow, list[Guess]]]:
        """Each wrong row, with the other choices of the routers that ran since the residual stream was last right.

        After those come the routers of earlier passes that no block's output has settled, which act through the cache.
        """
        routers: list[str] = []
        unsettled: list[str] = []
        wrong_passes: set[str] = set()
        for key in self.replay.order:
            prefix, path = split_key(key)
            routers = [router for router in routers if split_key(router)[0] == prefix]
            earlier = [router for router in unsettled if split_key(router)[0] != prefix]
            if is_choices(key) and key not in self.replay.shown:
                routers.append(key)
                unsettled.append(key)
            if key not in errors:
                continue
            wrong = (errors[key] > self.limits[key]).nonzero().flatten().tolist()
            # While an earlier pass is wrong itself, its routers are being tried for its own rows.
            cached = earlier if prefix.startswith(STEPS.word) and wrong_passes <= {prefix} else []
            if wrong:
                wrong_passes.add(prefix)
            for index in wrong if routers else ():
                row = TensorRow(key, index)
                own = self._other_choices(routers, self._tokens_behind(row, routers, len(errors[key])))
                yield row, [*own, *self._choices_in_the_cache(cached)]
            is_settled = path in self.replay.run.blocks and self._is_whole(key)
            if is_settled:
                unsettled = earlier
            if wrong or is_settled:
                routers = []

    def _choices_in_the_cache(self, routers: Sequence[str]) -> Iterator[Guess]:
        for key in routers:
            is_near = self.replay.routes[key].near_ties(self.replay.tie_limits[key])
            yield from self._other_choices([key], is_near.nonzero().flatten().tolist())

    def _is_whole(self, key: str) -> bool:
        found = overlap(key, self.replay.tensors[key], self.replay.exact[key].shape)
        return found is not None and found.region == WHOLE

    def _tokens_behind(self, row: TensorRow, routers: Sequence[str], rows: int) -> Sequence[int]:
        """A row's own token. A tensor that has no row for each token may be wrong through any, the last above all."""
        tokens = len(self.replay.routes[routers[0]].chosen)
        has_token_rows = rows == tokens and self.replay.exact[row.key].ndim > 1
        return [row.number] if has_token_rows else range(tokens)[::-1]

    def _other_choices(self, routers: Sequence[str], positions: Sequence[int]) -> Iterator[Guess]:
        for position in positions:
            for key in routers:
                for experts in self.replay.routes[key].alternatives(position, self.replay.tie_limits[key]):
                    yield Guess(key, position, experts)


def _by_router(guesses: Sequence[Guess]) -> Guesses:
    """Of two guesses for one token and router, the later counts."""
    by_router: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, position, experts in guesses:
        by_router[key][position] = experts
    return dict(by_router)
