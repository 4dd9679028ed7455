"""The golden of a language model: a prompt's pass, and then cached steps. Speech builds on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, cast

import torch
from torch import Tensor

from refzoo.arguments import require_count
from refzoo.goldens.record.inputs import DEFAULT_STEPS, ID_LIMIT, STEPS, Decoding, Inputs, is_figure, read_indices
from refzoo.goldens.record.runs import UNSEEN, Run
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.models import CausalLM
from refzoo.ops import KVCache
from refzoo.ops.errors import require
from refzoo.text.language import Chat, LanguageModel, Prompt


@dataclass(frozen=True, kw_only=True)
class DecodingInputs(Inputs):
    decoding: Decoding


class DecodingRun(Run):
    pass_names = STEPS
    inputs: DecodingInputs
    unseen_ids: Sequence[int] = ()  # A port's mistake may put these in the cache before the prompt.

    def decode(self, logits_of: Callable[[Tensor, KVCache], Tensor], new_cache: Callable[[int, int], KVCache]) -> None:
        """The prompt, then the cached steps. Tokens that the inputs do not have yet are chosen greedily."""
        decoding = self.inputs.decoding
        ids = decoding.prompt_ids
        cache = new_cache(1, len(self.unseen_ids) + len(ids) + decoding.steps)
        if self.unseen_ids:
            self.prefix = UNSEEN
            logits_of(torch.tensor([self.unseen_ids], device=self.model.device), cache)
        for index in range(decoding.steps + 1):
            self.prefix = STEPS.prefix(index)
            logits = logits_of(torch.tensor([ids], device=self.model.device), cache)[0, -1]
            if len(decoding.token_ids) == index:
                scores, tokens = logits.sort(descending=True, stable=True)
                to_feed = (decoding.step_ids or [])[index:]
                decoding.token_ids.append(to_feed[0] if to_feed else int(tokens[0]))
                decoding.runners_up.append(int(tokens[1]))
                decoding.leads.append(float(scores[0] - scores[1]))
            ids = [decoding.token_ids[index]]


def new_decoding(ids: list[int], steps: int, step_ids: list[int] | None, context: int, vocabulary: int) -> Decoding:
    if step_ids is not None:
        step_ids = [require_count("each of step_ids", token, least=0) for token in step_ids]
        require(max(step_ids, default=0) < vocabulary, f"step_ids has a token id outside 0 to {vocabulary - 1}")
        require(steps in (DEFAULT_STEPS, len(step_ids)), "step_ids sets the number of steps; leave out steps")
        steps = len(step_ids)
    require(len(ids) + steps <= context, f"the prompt and {steps} steps do not fit the context of {context}")
    return Decoding(ids, steps, token_ids=[], runners_up=[], leads=[], step_ids=step_ids or None)


def read_decoding(inputs: Settings, logits: Stored | None) -> Decoding:
    vocabulary = ID_LIMIT
    if logits is not None:
        require(len(logits.shape) == 2, f"{logits.name} must have the shape [tokens, vocabulary]")
        vocabulary = logits.shape[1]
    steps = inputs.get("steps", int)
    require(steps >= 0, "inputs.steps must be 0 or more")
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


@dataclass(frozen=True, kw_only=True)
class TextInputs(DecodingInputs):
    prompt: str


class TextRun(DecodingRun):
    task = LanguageModel.task
    logits_path = "lm_head"
    takes_padding = True
    module: CausalLM

    @classmethod
    def start(
        cls,
        model: LanguageModel,
        prompt: Prompt | Chat,
        steps: int,
        chat: bool = False,
        step_ids: list[int] | None = None,
    ) -> Self:
        # Both methods refuse a prompt of the other kind.
        prompt = model.chat_ids(cast(Chat, prompt)) if chat else cast(Prompt, prompt)
        ids = model.prompt_ids(prompt)
        text = prompt if isinstance(prompt, str) else model.tokenizer.decode(ids)
        decoding = new_decoding(ids, steps, step_ids, model.config.context, model.config.vocab_size)
        return cls(model, TextInputs(prompt=text, decoding=decoding))

    @classmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> TextInputs:
        prompt = inputs.get("prompt", str, "")
        return TextInputs(prompt=prompt, decoding=read_decoding(inputs, stored.get(cls.logits_path)))

    def run_passes(self) -> None:
        self.decode(lambda ids, cache: self.module(ids, cache=cache), self.module.new_cache)
