"""A golden that lies in a file, and the model that it was made from."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack, cast

from torch import Tensor

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.containers.versioned_files import VersionedFormat
from refzoo.models import CohereAsrConfig, backbone_of
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import RefzooError, blame, require

from ..loading import LoadOptions, as_model, load
from ..model import AnyModel, Model
from ..pooled import FromLanguageModel
from ..text.language import LanguageModel
from .arithmetic import FLOAT32
from .computing import attending_in_parts
from .golden_metadata import GoldenMetadata, parse_metadata
from .inputs import Decoding
from .measures import error_of, float16_share
from .routing import Route, are_experts, is_choices, logits_key
from .runs import Run, plain_module, split_key

# Version 2 added the experts' choices, and version 3 `step_ids` and encoder states.
GOLDEN = VersionedFormat("refzoo-golden", 3, "a golden", "; give the file from `refzoo golden` first")
SAME_MODEL_MARGIN = 1000  # times float32's noise, since another machine sums in another order


@dataclass(frozen=True)
class Golden:
    path: Path
    about: GoldenMetadata
    stored: dict[str, Stored]

    def __getitem__(self, key: str) -> Tensor:
        tensor = self.stored[key]
        return tensor.read(PLAIN_TYPES[tensor.kind])

    @property
    def values(self) -> int:
        return sum(tensor.numel for tensor in self.stored.values())

    def float16_shares(self) -> dict[str, float]:
        return {key: float16_share(self[key]) for key in self.about.order}

    def has_input(self, key: str) -> bool:
        return key in self.stored and split_key(key)[1].startswith("input.")

    def route(self, key: str) -> Route:
        """`key` is that of a router's choices."""
        return Route(self[logits_key(key)], self[key].long())

    def run(self, model: AnyModel, decoding: Decoding | None = None) -> Run:
        """The golden's computation on `model`. A `decoding` takes the place of its own."""
        inputs = self.about.inputs
        return self.about.run_class(model, replace(inputs, decoding=decoding or inputs.decoding))

    def open_model(
        self, model: AnyModel | Source | None, encoder: bool = True, **load_options: Unpack[LoadOptions]
    ) -> AnyModel:
        """`model`, or the recorded one, at the recorded commit and on its base. It must reproduce the golden."""
        recorded = self.about.model
        is_recorded = model is None or (isinstance(model, str | os.PathLike) and os.fspath(model) == recorded.source)
        if model is None:
            require(recorded.source, "the golden was made from a model in memory")
            model = self._found(recorded.source)
        if is_recorded and load_options.get("revision") is None:
            load_options["revision"] = recorded.revision
        if is_recorded and recorded.base and load_options.get("base") is None:
            load_options["base"] = recorded.base._replace(source=self._found(recorded.base.source))
        if not isinstance(model, Model):
            load_options["task"] = load_options.get("task") or self.about.task
            load_options["context"] = load_options.get("context") or recorded.context
        loaded = reference_model(model, encoder, **load_options)
        if isinstance(loaded, FromLanguageModel) and self.about.task == LanguageModel.task:
            loaded = loaded.language_model
        with blame(f"{loaded.source or loaded.name} is not the model of {self.path}"):
            self._check_reproduces(loaded)
        return loaded

    def _found(self, source: str) -> str:
        """A local model may have moved to the golden's folder. A suite's goldens name theirs from there."""
        if source.startswith("../"):
            return str(self.path.parent / source)
        beside = self.path.parent / Path(source).name
        has_moved = os.path.isabs(source) and not os.path.exists(source) and os.path.exists(beside)
        return str(beside) if has_moved else source

    def _check_reproduces(self, model: AnyModel) -> None:
        is_alike = model.task == self.about.task and model.config.model_type == self.about.model.architecture
        require(is_alike, "it has another architecture")
        has_input = self.about.inputs.lacks_encoder or not lacks_encoder(model)
        require(has_input, "it has no encoder; load it without encoder=False")
        context = self.about.model.context
        backbone = backbone_of(model.config)
        longrope = backbone and backbone.rope.longrope
        if longrope and context:
            is_long = context > longrope.original_context
            require(longrope.is_long == is_long, f"it has LongRoPE's other factors; load it with context={context}")
        self._check_ids(model)
        unseen = {key: self.about.noise[FLOAT32.name][key] for key in self.about.order}

        def check(key: str, output: Tensor) -> Tensor | None:
            if key not in unseen:
                return None
            limit = SAME_MODEL_MARGIN * (unseen.pop(key) or 0) + 1e-12
            expected = self[key]
            require(output.shape == expected.shape, f"{key} differs")
            if is_choices(key):
                return expected.to(output)  # The logits agreed, but this machine may settle a near tie the other way.
            require(error_of(key, output, expected, self.about.is_capped) <= limit, f"{key} differs")
            return None

        run = self.run(model)
        with attending_in_parts(run.root):
            run.trace(check, self.about.order)
        if unseen:
            raise RefzooError(f"it has no {next(iter(unseen))!r}")

    def _check_ids(self, model: AnyModel) -> None:
        """On a GPU, an id past the embedding would end all use of that GPU in this process."""
        config = backbone_of(model.config) or cast(CohereAsrConfig, model.config)
        ids = [token for one in self.about.inputs.passes().values() for token in one.ids]
        require(max(ids) < config.vocab_size, "its vocabulary is smaller")
        if isinstance(config, CohereAsrConfig):
            require(len(ids) <= config.max_position_embeddings, "it has fewer positions")


def read_golden(source: Source) -> Golden:
    path = user_path(source)
    about, stored = GOLDEN.read(path)
    with blame(f"{path}: this golden is damaged"):
        golden = Golden(path, parse_metadata(about, stored), stored)
        for key in filter(is_choices, golden.about.order):
            logits, chosen = golden.route(key)
            require(are_experts(chosen, logits.shape[-1]), f"{key!r} does not hold its router's experts")
    return golden


def lacks_encoder(model: AnyModel | Source | None) -> bool:
    config = plain_module(model).config if isinstance(model, Model) else None
    return isinstance(config, CohereAsrConfig) and config.encoder is None


def reference_model(model: AnyModel | Source, encoder: bool = True, **load_options: Unpack[LoadOptions]) -> AnyModel:
    if not encoder and not isinstance(model, Model):
        return reference_model(load(model, encoder=False, **load_options))
    loaded = as_model(model, **load_options)
    plain_module(loaded)  # This refuses an unknown wrapper, before anything asks for the config.
    cause = f"{loaded.name} was loaded in {loaded.dtype}, which rounds it"
    require(loaded.dtype.itemsize >= 4, f"{cause}; load it in float32")
    return loaded
