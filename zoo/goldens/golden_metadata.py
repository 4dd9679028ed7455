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
from .key_traits import Trait, has_trait
from .routing import is_choices, logits_key
from .runs import Run, split_key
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
    _check_texts(about.section("versions"))
    order = _order(about, stored)
    _refuse_other_tasks_tensors(task, stored)
    inputs = RUNS[task].read_inputs(about.section("inputs"), stored)
    _check_passes(order, stored, inputs.passes())
    noise = _all_noise(about.section("noise"), order)
    is_capped = "capped_noise" in about
    if is_capped:
        noise = _all_noise(about.section("capped_noise"), order)
    return GoldenMetadata(task, _model(about.section("model")), inputs, order, noise, is_capped)


def _refuse_other_tasks_tensors(task: str, stored: Mapping[str, Stored]) -> None:
    input_tensors = {key for run_class in RUNS.values() for key in run_class.input_tensors}
    for key in input_tensors.difference(RUNS[task].input_tensors):
        require(key not in stored, f"it has {key}, which a {task} golden does not")


def _model(model: Settings) -> RecordedModel:
    model.get("sha256", str, "")
    _check_texts(model.section("files"))
    source = _source(model)
    architecture = model.get("architecture", str)
    if not (architecture.isascii() and architecture.isprintable()):
        raise model.wrong("architecture", "an architecture's name")
    base = _base(model.section("base")) if "base" in model else None
    context = model.size("context") if "context" in model else None
    is_gguf = any(name.lower().endswith(".gguf") for name in model.section("files").values)
    return RecordedModel(source, architecture, _revision(model), base, context, is_gguf)


def _base(base: Settings) -> BaseName:
    return BaseName(_source(base), _revision(base))


def _source(section: Settings) -> str:
    source = section.get("source", str)
    if "\0" in source:
        raise section.wrong("source", "a path or a hub id")
    return source


def _revision(section: Settings) -> str | None:
    return section.get("revision", str, "") or None


def _check_texts(section: Settings) -> None:
    for key in section.values:
        section.get(key, str)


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
        require(
            len(choices) == len(logits) == 2 and choices[0] == logits[0], f"{key!r} does not fit its router's logits"
        )
    return order


def _all_noise(noise: Settings, order: list[str]) -> dict[str, dict[str, float | None]]:
    return {name: _noise(noise, name, order) for name in RECORDED}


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
