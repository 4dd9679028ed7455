"""A stored golden, and the model that it was made from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack, cast

from torch import Tensor

from refzoo.load_options import LoadOptions
from refzoo.loaders.containers.portable import located_source
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.containers.versioned_files import VersionedFormat
from refzoo.loading import as_model
from refzoo.model import AnyModel, Model
from refzoo.models import CohereAsrConfig, backbone_of
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import RefzooError, blame, require

from .arithmetic import FLOAT32
from .computing import attending_in_parts
from .golden_metadata import GoldenMetadata, parse_metadata
from .inputs import Decoding
from .keys import is_choices, logits_key, some_names, split_key
from .measures import error_of, float16_share
from .routing import Route, are_experts
from .runs import Run, plain_module
from .tasks.speech import ENCODER_PATHS, PROJECTED, SpeechInputs

# Version 2 added the experts' choices, 3 `step_ids` and encoder states, and 4 paths from the golden's own folder.
GOLDEN = VersionedFormat("refzoo-golden", 4, "a golden", "; give the file from `refzoo golden` first")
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

    def with_step_ids(self, ids: Sequence[int]) -> "Golden":
        """For a replay of other steps. The stored tensors of the steps then give only their shapes."""
        inputs = self.about.inputs
        assert inputs.decoding is not None
        token_ids = [*ids, *inputs.decoding.token_ids[len(ids) :]]
        decoding = replace(inputs.decoding, token_ids=token_ids, step_ids=list(ids))
        return replace(self, about=replace(self.about, inputs=replace(inputs, decoding=decoding)))

    def for_decoder(self) -> "Golden":
        """The part of a speech golden that a model without its encoder computes."""
        inputs = self.about.inputs
        if not isinstance(inputs, SpeechInputs):
            raise RefzooError("encoder=False is for speech models")
        if inputs.lacks_encoder:
            return self
        require(PROJECTED in self.stored, f"{self.path}: it has no {PROJECTED}, so it needs the encoder")
        order = [key for key in self.about.order if not key.startswith(ENCODER_PATHS)]
        require(order, f"{self.path}: it has no tensor of the decoder, so it needs the encoder")
        inputs = replace(inputs, samples=None, states=self[PROJECTED])
        return replace(self, about=replace(self.about, inputs=inputs, order=order))

    def open_model(self, model: AnyModel | Source | None, **load_options: Unpack[LoadOptions]) -> AnyModel:
        """`model`, or the recorded one, at the recorded commit and on its base. It must reproduce the golden."""
        recorded = self.about.model
        spellings = (recorded.source, self.found(recorded.source))
        is_recorded = model is None or (isinstance(model, str | os.PathLike) and os.fspath(model) in spellings)
        if model is None:
            require(recorded.source, "the golden was made from a model in memory")
            model = self.found(recorded.source)
        if is_recorded and load_options.get("revision") is None:
            load_options["revision"] = recorded.revision
        if is_recorded and recorded.base and load_options.get("base") is None:
            load_options["base"] = recorded.base._replace(source=self.found(recorded.base.source))
        if not isinstance(model, Model):
            load_options["task"] = load_options.get("task") or self.about.task
            load_options["context"] = load_options.get("context") or recorded.context
        loaded = reference_model(model, **load_options)
        with blame(f"{loaded.source or loaded.name} is not the model of {self.path}"):
            self._check_reproduces(loaded)
        return loaded

    def found(self, source: str) -> str:
        """Where a recorded source is. A local model may have moved to the golden's folder."""
        source = located_source(source, self.path)
        beside = self.path.parent / Path(source).name
        has_moved = os.path.isabs(source) and not os.path.exists(source) and os.path.exists(beside)
        return str(beside) if has_moved else source

    def _check_reproduces(self, model: AnyModel) -> None:
        is_alike = model.task == self.about.task and model.config.model_type == self.about.model.architecture
        require(is_alike, "it has another architecture")
        has_input = self.about.inputs.lacks_encoder or not lacks_encoder(model)
        require(has_input, "it has no encoder; load it without encoder=False")
        # On a GPU, an id past the embedding would end all use of that GPU in this process.
        config = backbone_of(model.config) or cast(CohereAsrConfig, model.config)
        ids = [token for one in self.about.inputs.passes().values() for token in one.ids]
        require(max(ids) < config.vocab_size, "its vocabulary is smaller")
        if isinstance(config, CohereAsrConfig):
            require(len(ids) <= config.max_position_embeddings, "it has fewer positions")
        unseen = {key: self.about.noise[FLOAT32.name][key] for key in self.about.order}

        def check(key: str, output: Tensor) -> Tensor | None:
            if key not in unseen:
                return None
            limit = SAME_MODEL_MARGIN * (unseen.pop(key) or 0) + 1e-12
            expected = self[key]
            require(output.shape == expected.shape, f"{key} differs")
            if is_choices(key):
                return expected.to(output)  # The logits agreed, but this machine may settle a near tie the other way.
            advice = "load it with the golden's options, or make the golden again"
            require(error_of(key, output, expected, self.about.is_capped) <= limit, f"{key} differs; {advice}")
            return None

        run = self.run(model)
        with attending_in_parts(run.root):
            run.trace(check, self.about.order)
        require(not unseen, some_names("it lacks some tensors", list(unseen)))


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


def reference_model(model: AnyModel | Source, **load_options: Unpack[LoadOptions]) -> AnyModel:
    loaded = as_model(model, **load_options)
    plain_module(loaded)  # This refuses an unknown wrapper, before anything asks for the config.
    cause = f"{loaded.name} was loaded in {loaded.dtype}, which rounds it"
    require(loaded.dtype.itemsize >= 4, f"{cause}; load it in float32")
    return loaded
