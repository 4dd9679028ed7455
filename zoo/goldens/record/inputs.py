"""What a golden was made from, and the forward passes that this asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refzoo.loaders.containers.settings import Settings

ID_LIMIT = 2**31  # Ports hold a token's id in a signed 32-bit number.
FIGURE_LIMIT = 1e300
DEFAULT_STEPS = 4
IDS_KEY = "input_ids"  # under which a port may give the tokens that it ran
STORED_IDS = "input.prompt_ids"
STORED_TOKENS = "input.token_ids"
PROMPT_KEYS = (IDS_KEY, "prompt_ids", STORED_IDS)  # all that are taken for those tokens
MASK_KEY = "attention_mask"  # 1 on the real tokens of a padded prompt
TOKEN_KEYS = ("token_ids", "sequences", STORED_TOKENS)  # the tokens that a port went on with


class PassNames(NamedTuple):
    """The keys of a run's first pass have no prefix. Those of each later pass start with a word and a number."""

    word: str
    first_number: int

    def prefix(self, index: int) -> str:
        """The prefix of the pass at `index` among all passes."""
        return f"{self.word}.{index - 1 + self.first_number}." if index else ""

    def number(self, key: str) -> int | None:
        """The number in the prefix of a key, if it has such a prefix."""
        return int(key.split(".")[1]) if key.startswith(f"{self.word}.") else None


STEPS = PassNames("step", 0)
QUESTIONS = PassNames("question", 1)


class Pass(NamedTuple):
    ids: Sequence[int]
    start: int = 0  # the first token's position; the tokens before it are in the cache
    option_rows: Sequence[int] = ()  # the tokens that a head reads


class TextToTokenize(NamedTuple):
    text: str
    add_special_tokens: bool


@dataclass(frozen=True)
class Decoding:
    """A prompt and its cached steps. The last three lists gain an item in each pass of a golden's first run."""

    prompt_ids: list[int]
    steps: int
    token_ids: list[int]
    runners_up: list[int]
    leads: list[float]
    step_ids: list[int] | None = None  # where the steps are fed these, and not the model's own choices


@dataclass(frozen=True, kw_only=True)
class Inputs:
    decoding: Decoding | None = None  # None where the task takes no cached steps

    def passes(self) -> dict[str, Pass]:
        """By the prefix of their keys. A task with no cached steps has its own."""
        decoding = self.decoding
        assert decoding is not None
        passes = {"": Pass(decoding.prompt_ids)}
        for step, token in enumerate(decoding.token_ids[: decoding.steps]):
            passes[STEPS.prefix(step + 1)] = Pass([token], len(decoding.prompt_ids) + step)
        return passes

    def as_json(self) -> dict[str, Any]:
        """The `inputs` of a golden's JSON."""
        fields = vars(self) | (vars(self.decoding) if self.decoding else {})
        return {key: value for key, value in fields.items() if not isinstance(value, Decoding | Tensor | None)}

    def start_of(self, key: str) -> int:
        """The position of the first token in a key's pass."""
        step = STEPS.number(key)
        return 0 if step is None or self.decoding is None else len(self.decoding.prompt_ids) + step

    def tensors(self) -> dict[str, Tensor]:
        """The inputs that a golden stores as tensors, so that a port can read them without parsing the JSON."""
        tensors = {}
        for prefix, one in self.passes().items():
            if not one.start:
                tensors[prefix + STORED_IDS] = torch.tensor(one.ids, dtype=torch.int32)
            if one.option_rows:
                tensors[f"{prefix}input.option_rows"] = torch.tensor(one.option_rows, dtype=torch.int32)
        if self.decoding:
            tensors[STORED_TOKENS] = torch.tensor(self.decoding.token_ids, dtype=torch.int32)
        return tensors

    @property
    def lacks_encoder(self) -> bool:
        """Whether a decoder is given the states that its encoder would make."""
        return False

    def text_to_tokenize(self) -> TextToTokenize | None:
        """What a port's own tokenizer should make the first pass's ids of, where that is checked."""
        return None


def is_figure(value: Any) -> bool:
    """Whether a value from JSON is a finite number of 0 or more."""
    return type(value) in (int, float) and 0 <= value < FIGURE_LIMIT


def read_indices(section: Settings, key: str, below: int, count: int | None = None) -> list[int]:
    """A list of whole numbers. With no `count`, it may have any length but 0."""
    values = section.get(key, list)
    length_fits = bool(values) if count is None else len(values) == count
    if not length_fits or not all(type(value) is int and 0 <= value < below for value in values):
        raise section.wrong(key, f"a list of {count or 'one or more'} whole numbers from 0 to {below - 1}")
    return values
