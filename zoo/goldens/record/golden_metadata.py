"""A golden's JSON, checked against itself and against the file's tensors. docs/goldens.md describes each field."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from refzoo.loaders.checkpoint import BaseName
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dtypes import KINDS, dtype_name
from refzoo.ops.errors import require

from .arithmetic import RECORDED
from .inputs import Inputs, Pass, is_figure
from .keys import Trait, has_trait, is_choices, logits_key, split_key
from .runs import Run
from .tasks import RUNS

GOLDEN_DTYPES = (torch.float32, torch.float64)
CHOICES_KIND = "I32"


@dataclass(frozen=True)
class RecordedModel:
    source: str  # empty for a model that was made in memory
    architecture: str
    revision: str | None  # the commit of a model from the hub
    base: BaseName | None  # where the model is an adapter
    context: int | None  # where one was chosen at the load
    is_gguf: bool


@dataclass(frozen=True)
class GoldenMetadata:
    task: str
    model: RecordedModel
    inputs: Inputs
    order: list[str]
    noise: dict[str, dict[str, float | None]]  # by arithmetic and key; None where that arithmetic overflows
    is_capped: bool  # whether the noise was measured with outliers scaled down, which early goldens' was not

    @property
    def run_class(self) -> type[Run]:
        return RUNS[self.task]


def parse_metadata(about: Settings, stored: Mapping[str, Stored]) -> GoldenMetadata:
    task = about.get("task", str)
    about.expect({"task": tuple(RUNS), "dtype": tuple(map(dtype_name, GOLDEN_DTYPES))})
    order = _order(about, stored)
    inputs = RUNS[task].read_inputs(about.section("inputs"), stored)
    _check_passes(order, stored, inputs.passes())
    is_capped = "capped_noise" in about
    noise = about.section("capped_noise" if is_capped else "noise")
    by_arithmetic = {name: _noise(noise, name, order) for name in RECORDED}
    return GoldenMetadata(task, _model(about.section("model")), inputs, order, by_arithmetic, is_capped)


def _model(model: Settings) -> RecordedModel:
    source, revision = _name(model)
    base = BaseName(*_name(model.section("base"))) if "base" in model else None
    context = model.size("context") if "context" in model else None
    is_gguf = any(name.lower().endswith(".gguf") for name in model.section("files").values)
    return RecordedModel(source, model.get("architecture", str), revision, base, context, is_gguf)


def _name(section: Settings) -> tuple[str, str | None]:
    source = section.get("source", str)
    require("\0" not in source, f"{section.prefix}source must be a path or a hub id")
    return source, section.get("revision", str, "") or None


def _order(about: Settings, stored: Mapping[str, Stored]) -> list[str]:
    order = about.texts("order")
    if not order or len(set(order)) < len(order):
        raise about.wrong("order", "a list of its tensors, each once")
    kinds = [KINDS[dtype] for dtype in GOLDEN_DTYPES]
    for key in order:
        require(key in stored, f"the tensor {key!r} is missing")
        held = [CHOICES_KIND] if is_choices(key) else kinds
        require(stored[key].kind in held and stored[key].numel, f"{key!r} does not hold {' or '.join(held)} values")
    for key in filter(is_choices, order):
        require(logits_key(key) in order, f"{key!r} is without its router's logits")
        choices, logits = stored[key].shape, stored[logits_key(key)].shape
        fits = len(choices) == len(logits) == 2 and choices[0] == logits[0]
        require(fits, f"{key!r} does not fit its router's logits")
    return order


def _noise(noise: Settings, arithmetic: str, order: list[str]) -> dict[str, float | None]:
    errors = noise.get(arithmetic, list)
    if len(errors) != len(order) or not all(error is None or is_figure(error) for error in errors):
        raise noise.wrong(arithmetic, f"a list of {len(order)} errors, each null or a number of 0 or more")
    return dict(zip(order, errors, strict=True))


def _check_passes(order: list[str], stored: Mapping[str, Stored], passes: Mapping[str, Pass]) -> None:
    for key in order:
        prefix, path = split_key(key)
        require(prefix in passes, f"{key!r} is of a pass that its inputs do not have")
        if has_trait(path, Trait.ROW_FOR_EACH_TOKEN):
            tokens = len(passes[prefix].ids)
            require(stored[key].shape[:1] == (tokens,), f"{key} does not have a row for each of its {tokens} tokens")
