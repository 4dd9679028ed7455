"""What the tasks that decode share: a prompt's pass, and then cached steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.ops import KVCache
from refzoo.ops.errors import require

from ...arguments import require_count
from ..inputs import DEFAULT_STEPS, ID_LIMIT, STEPS, Decoding, Given, Inputs, Pass, is_figure, read_indices
from ..runs import UNSEEN, Run


@dataclass(frozen=True, kw_only=True)
class DecodingInputs(Inputs):
    decoding: Decoding

    def passes(self) -> dict[str, Pass]:
        return self.decoding.passes()


class DecodingRun(Run):
    pass_names = STEPS
    inputs: DecodingInputs
    options = ("step_ids",)
    unseen_ids: Sequence[int] = ()  # A port's mistake may put these in the cache before the prompt.

    def decode(self, logits_of: Callable[[Tensor, KVCache], Tensor], new_cache: Callable[[int, int], KVCache]) -> None:
        """The prompt, then the cached steps. Tokens that the inputs do not have yet are chosen greedily."""
        decoding = self.inputs.decoding
        ids = decoding.prompt_ids
        cache = new_cache(1, len(self.unseen_ids) + len(ids) + decoding.steps)
        if self.unseen_ids:
            self.prefix = UNSEEN
            logits_of(self.batch_of_one(self.unseen_ids), cache)
        for index in range(decoding.steps + 1):
            self.prefix = STEPS.prefix(index)
            logits = logits_of(self.batch_of_one(ids), cache)[0, -1]
            if len(decoding.token_ids) == index:
                _choose(decoding, logits)
            ids = [decoding.token_ids[index]]


def _choose(decoding: Decoding, logits: Tensor) -> None:
    scores, tokens = logits.sort(descending=True, stable=True)
    to_feed = (decoding.step_ids or [])[len(decoding.token_ids) :]
    decoding.token_ids.append(to_feed[0] if to_feed else int(tokens[0]))
    decoding.runners_up.append(int(tokens[1]))
    decoding.leads.append(float(scores[0] - scores[1]))


def new_decoding(prompt_ids: list[int], given: Given, context: int, vocabulary: int) -> Decoding:
    step_ids = None
    if given.step_ids is not None:
        step_ids = [require_count("each of step_ids", token, least=0) for token in given.step_ids]
        require(max(step_ids, default=0) < vocabulary, f"step_ids has a token id outside 0 to {vocabulary - 1}")
        require(given.steps in (DEFAULT_STEPS, len(step_ids)), "step_ids sets the number of steps; leave out steps")
    steps = given.steps if step_ids is None else len(step_ids)
    require(len(prompt_ids) + steps <= context, f"the prompt and {steps} steps do not fit the context of {context}")
    return Decoding(prompt_ids, steps, token_ids=[], runners_up=[], leads=[], step_ids=step_ids or None)


def read_decoding(inputs: Settings, logits: Stored | None) -> Decoding:
    vocabulary = ID_LIMIT
    if logits is not None:
        require(len(logits.shape) == 2, f"{logits.name} must have the shape [tokens, vocabulary]")
        vocabulary = logits.shape[1]
    steps = inputs.get("steps", int)
    if steps < 0:
        raise inputs.wrong("steps", "0 or more")
    leads = inputs.get("leads", list)
    if len(leads) != steps + 1 or not all(map(is_figure, leads)):
        raise inputs.wrong("leads", f"a list of {steps + 1} numbers of 0 or more")
    return Decoding(
        prompt_ids=read_indices(inputs, "prompt_ids", vocabulary),
        steps=steps,
        token_ids=read_indices(inputs, "token_ids", vocabulary, steps + 1),
        runners_up=read_indices(inputs, "runners_up", vocabulary, steps + 1),
        leads=leads,
        step_ids=read_indices(inputs, "step_ids", vocabulary, steps) if "step_ids" in inputs else None,
    )
