"""What the tasks that decode share: a prompt's pass, and then cached steps."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.ops import KVCache
from refzoo.ops.errors import require

from ..inputs import ID_LIMIT, STEPS, Decoding, Inputs, Pass, is_figure, read_indices
from ..runs import Run


@dataclass(frozen=True, kw_only=True)
class DecodingInputs(Inputs):
    decoding: Decoding

    def passes(self) -> dict[str, Pass]:
        return self.decoding.passes()


class DecodingRun(Run):
    pass_names = STEPS
    inputs: DecodingInputs

    def decode(self, logits_of: Callable[[Tensor, KVCache], Tensor], new_cache: Callable[[int, int], KVCache]) -> None:
        """The prompt, then the cached steps. Tokens that the inputs do not have yet are chosen greedily."""
        decoding = self.inputs.decoding
        ids = decoding.prompt_ids
        cache = new_cache(1, len(ids) + decoding.steps)
        for index in range(decoding.steps + 1):
            self.prefix = STEPS.prefix(index)
            logits = logits_of(self.batch_of_one(ids), cache)[0, -1]
            if len(decoding.token_ids) == index:
                _choose(decoding, logits)
            ids = [decoding.token_ids[index]]


def _choose(decoding: Decoding, logits: Tensor) -> None:
    scores, tokens = logits.sort(descending=True, stable=True)
    decoding.token_ids.append(int(tokens[0]))
    decoding.runners_up.append(int(tokens[1]))
    decoding.leads.append(float(scores[0] - scores[1]))


def new_decoding(prompt_ids: list[int], steps: int, context: int) -> Decoding:
    require(len(prompt_ids) + steps <= context, f"the prompt and {steps} steps do not fit the context of {context}")
    return Decoding(prompt_ids, steps, token_ids=[], runners_up=[], leads=[])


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
    )
