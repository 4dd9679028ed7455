"""Writes a suite: each case's model, input and goldens."""

import json
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from refzoo.arguments import require_count
from refzoo.goldens.record.golden_file import golden
from refzoo.goldens.record.stored_golden import read_golden
from refzoo.goldens.record.tasks import RUNS
from refzoo.loaders.containers.atomic import PREFIX, files_under, updating_folder
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.progress import progress
from refzoo.loaders.registry import tiny_configs
from refzoo.loaders.saving import OWN_KINDS, parse_kind
from refzoo.loading import load
from refzoo.model import AnyModel
from refzoo.models import ModelConfig, backbone_of
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.tiny_models import tiny_config

from .cases import CasePlan, Request, cases_for
from .models import formats_of, write_model
from .requests import GOLDEN_ARGUMENTS, as_port_reads, rounds_of, with_ids, with_shared_ids
from .stored_suite import INDEX, Case, read_suite, write_index

# A golden with more has only its blocks' outputs and its results, which keeps a suite small.
MOST_DENSE_TOKENS = 21
MOST_DENSE_STEPS = 3


def suite(
    out: Source, architecture: str | Sequence[str] | None = None, seed: int = 0, quant: str | None = None
) -> Path:
    """Writes the cases of an architecture that `tiny` knows, or of several. By default it writes those of all.

    `quant` is the type of the matrices that would be F32.
    """
    root = user_path(out)
    seed = require_count("seed", seed, least=0)
    names = [architecture] if isinstance(architecture, str) else architecture
    chosen = tiny_configs().values() if names is None else map(tiny_config, names)
    configs = {config.model_type: config for config in chosen}
    require(configs, "name at least one architecture")
    kind = parse_kind(quant or "F32")
    require(kind in OWN_KINDS, f"a suite's quant must be one of {', '.join(OWN_KINDS)}, not {quant}")
    _earlier_files(root)
    plans = [(name, plan) for name, config in configs.items() for plan in _plans(config, kind)]
    with updating_folder(root, lambda folder, _: _earlier_files(folder)) as new:
        writer = _Writer(new, seed)
        cases = [writer.case(name, plan) for name, plan in progress("Writing the suite", "cases", plans)]
        write_index(new, cases, seed)
    return root


def _plans(config: ModelConfig, kind: str) -> Iterator[CasePlan]:
    """A model that only a folder can hold has no case in a block type."""
    for plan in cases_for(config):
        model = replace(plan.model, kind=kind) if plan.model.kind == "F32" else plan.model
        if formats_of(model):
            yield replace(plan, model=model)


def _earlier_files(root: Path) -> set[str]:
    """The files of the folder's suite. A folder that holds anything else, and no suite, is refused."""
    with blame(root):
        require(not root.is_file(), "this is a file; name a folder for the suite")
        if not root.exists() or all(entry.name.startswith(PREFIX) for entry in root.iterdir()):
            return set()
    try:
        cases = read_suite(root).cases
    except RefzooError:
        raise RefzooError(f"{root}: this folder is not empty, and holds no suite to replace; name another") from None
    files = {INDEX}
    for case in cases:
        files.update(case.goldens)
        beside_input = (root / case.input).parent.glob("clip-*.wav")
        files.update([case.input], (clip.relative_to(root).as_posix() for clip in beside_input))
        for model in case.models.values():
            files.update(
                [f"{model}/{name}" for name in files_under(root / model)] if (root / model).is_dir() else [model]
            )
    return {name for name in files if (root / name).exists()}


class _Writer:
    def __init__(self, root: Path, seed: int) -> None:
        self.root = root
        self.seed = seed
        self.models: dict[Path, dict[str, Path]] = {}  # those that are written, by their folder and name

    def case(self, architecture: str, plan: CasePlan) -> Case:
        name = f"{architecture}/{plan.name}"
        folder = self.root / architecture / "cases" / plan.name
        folder.mkdir(parents=True)
        paths = self._model_paths(self.root / architecture / "models", plan)
        path = paths.get("gguf") or paths["folder"]
        model = load(path, context=_long_context(plan.model.config))
        # The suite can then be moved.
        model.origin = model.origin._replace(source=Path(os.path.relpath(path, folder)).as_posix())
        generator = random.Random(f"{self.seed} {name}")
        goldens = [] if plan.checks_ids else [folder / f"golden-{n}.safetensors" for n in range(len(plan.requests))]
        if plan.checks_ids:
            requests = [with_ids(request, model) for request in plan.requests]
        else:
            pairs = zip(plan.requests, goldens, strict=True)
            text_seed = f"{self.seed} {name} text"
            requests = [_write_golden(request, model, generator, text_seed, path) for request, path in pairs]
        document = {"requests": requests, "together": plan.together}
        (folder / "input.json").write_text(json.dumps(document) + "\n", encoding="utf-8")
        return Case(
            name=name,
            purpose=plan.purpose,
            models={key: self._relative(path) for key, path in paths.items()},
            input=self._relative(folder / "input.json"),
            goldens=[self._relative(path) for path in goldens],
            features=plan.features,
        )

    def _model_paths(self, folder: Path, plan: CasePlan) -> dict[str, Path]:
        key = folder / plan.model.name
        if key not in self.models:
            folder.mkdir(exist_ok=True)
            self.models[key] = write_model(plan.model, folder, self.seed)
        return self.models[key]

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


def _long_context(config: ModelConfig) -> int | None:
    """No file says that LongRoPE is to take its long factors, so the context must."""
    backbone = backbone_of(config)
    is_long = backbone and backbone.rope.longrope and backbone.rope.longrope.is_long
    return backbone.context if backbone and is_long else None


def _write_golden(
    request: Request, model: AnyModel, generator: random.Random, text_seed: str, path: Path
) -> dict[str, object]:
    clip = path.with_name(path.stem.replace("golden", "clip") + ".wav")
    arguments = GOLDEN_ARGUMENTS[model.task](request, model, generator, clip)
    arguments = with_shared_ids(arguments, request, model, text_seed)
    is_dense = max(request.tokens, request.frames) <= MOST_DENSE_TOKENS and request.steps <= MOST_DENSE_STEPS
    golden(model, path, patterns=None if is_dense else ["*.layers.*", RUNS[model.task].logits_path], **arguments)
    for_port = as_port_reads(read_golden(path), arguments)
    if request.rounds:
        for_port["rounds"] = rounds_of(request, arguments["step_ids"], model, generator, text_seed)
    return for_port
