"""What the goldens share whose model makes one vector of a whole text, in one pass."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from refzoo.batching import TokenRow
from refzoo.goldens.record.inputs import ID_LIMIT, STEPS, Inputs, Pass, TextToTokenize, read_indices
from refzoo.goldens.record.precision import true_float32
from refzoo.goldens.record.runs import Run
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.tokenizers.embedding_end import END_OF_TEXT, END_OF_TURN
from refzoo.loaders.tokenizers.tokenizer import framing
from refzoo.models import Pooled
from refzoo.watching import hooked, overriding

POOL = "pool"
MOST_PADDING = 64  # tokens that a port is suspected of having added


@dataclass(frozen=True, kw_only=True)
class PooledInputs(Inputs):
    prompt: str  # the whole text that was tokenized
    prompt_ids: list[int]

    adds_special_tokens: ClassVar[bool] = True

    def passes(self) -> dict[str, Pass]:
        return {"": Pass(self.prompt_ids)}

    def text_to_tokenize(self) -> TextToTokenize:
        return TextToTokenize(self.prompt, self.adds_special_tokens)


class PooledRun(Run):
    pass_names = STEPS
    checks_ids = True
    module: Pooled
    inputs: PooledInputs
    inputs_class: ClassVar[type[PooledInputs]] = PooledInputs
    before_norm: Tensor  # the last pass's residual stream [1, T, D], as the final norm got it

    @classmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> PooledInputs:
        texts = [field.name for field in fields(cls.inputs_class) if field.type is str]
        values: dict[str, Any] = {name: inputs.get(name, str) for name in texts}
        if "dimensions" in inputs and hasattr(cls.inputs_class, "dimensions"):
            values["dimensions"] = inputs.size("dimensions")
        return cls.inputs_class(prompt_ids=read_indices(inputs, "prompt_ids", ID_LIMIT), **values)

    def run_passes(self) -> None:
        self.run_on(self.inputs.prompt_ids)

    def run_on(self, ids: list[int]) -> None:
        def keep_stream(norm: object, arguments: tuple[Tensor]) -> None:
            (self.before_norm,) = arguments

        def keep_pooled(pool: object, arguments: object, output: Tensor) -> None:
            self.pooled = output[0].cpu()

        module = self.module
        with module.model.norm.register_forward_pre_hook(keep_stream), module.pool.register_forward_hook(keep_pooled):
            self.read_out(self.eager.run_rows([TokenRow(ids)]))

    def read_out(self, output: Tensor) -> None:
        """Calls the modules that stand for what the wrapper does with the model's output."""

    def other_ids(self) -> dict[str, list[int]]:
        ids = self.inputs.prompt_ids
        tokenizer = self.model.tokenizer
        before, after = framing(tokenizer.backend) if self.inputs.adds_special_tokens else ([], [])
        unended = ids[: len(ids) - len(after)]
        others = {"no end token": unended, "the end token twice": ids + after, "no start token": ids[len(before) :]}
        for name in dict.fromkeys((END_OF_TEXT, END_OF_TURN, tokenizer.named.get("eos_token", END_OF_TEXT))):
            if (token := tokenizer.backend.token_to_id(name)) is not None:
                cause = f"{name} appended in place of the end token" if after else f"{name} appended to the text"
                others[cause] = [*unended, token]
        if "bos_token" in tokenizer.named:
            others["a start token too many"] = [tokenizer.token_id(tokenizer.named["bos_token"]), *ids]
        return others

    def outputs_with_padding(self, key: str) -> Iterator[tuple[str, Tensor]]:
        """The backbone is causal, so one pass with the most padding has the states of every shorter one."""
        ids = self.inputs.prompt_ids
        count = min(MOST_PADDING, self.module.config.backbone.context - len(ids))
        padded = ids + [self.pad_id()] * count
        backbone = self.module.model
        places = torch.arange(len(padded), device=self.model.device)
        hiding_padding = ((places <= places[:, None]) & (places < len(ids)))[None]
        for mask in (None, hiding_padding) if backbone.obeys_masks else (None,):
            with overriding(backbone, "forward", partial(backbone.forward, mask=mask)):
                whole = self.outputs_on(padded, [key, "model"])
            for length in range(len(ids) + 1, len(padded) + 1):
                if key.split(".")[0] == "model":
                    cause = f"{length - len(ids)} tokens of padding after the text, which must not be saved or read"
                    yield cause, whole[key][:length]
                else:
                    cause = f"reading a pad position, with {length - len(ids)} tokens of padding after the text"
                    yield cause, self._from_states(whole["model"][:length], padded[:length], key)

    def pad_id(self) -> int:
        tokenizer = self.model.tokenizer
        return tokenizer.token_id(tokenizer.named["pad_token"]) if "pad_token" in tokenizer.named else 0

    def _from_states(self, states: Tensor, ids: list[int], key: str) -> Tensor:
        """What the head makes of `states`, if it takes every one of them for the text's."""
        pool = self.module.pool
        right = pool.forward
        with ExitStack() as stack:
            stack.enter_context(overriding(self.module.model, "forward", lambda ids: states[None].to(ids.device)))
            stack.enter_context(overriding(pool, "forward", lambda x, counted: right(x, torch.ones_like(counted))))
            return self.outputs_on(ids, [key])[key]

    @torch.no_grad()
    def outputs_on(self, ids: list[int], keys: list[str]) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}

        def keep(path: str, output: Tensor) -> None:
            outputs[path] = output[0].cpu()

        with true_float32(), hooked(self.root, keys, keep):
            self.run_on(ids)
        return outputs
