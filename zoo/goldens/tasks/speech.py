"""The golden of a speech model: one clip through the encoder, and the first tokens of its transcript."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import Stored
from refzoo.models import CohereAsr
from refzoo.models.conformer import RelativeAttention
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import require
from refzoo.ops.log_mel import HOP, MIN_SAMPLES
from refzoo.ops.norms import at_least_float32

from ...model import AnyModel
from ...speech.audio import CHUNK, clip_name, read_chunk
from ...speech.transcribing import SpeechModel
from ..inputs import Given
from ..transcribe_cpp import require_dump_folder, write_dump
from .decoding import DecodingInputs, DecodingRun, new_decoding, read_decoding

if TYPE_CHECKING:
    from ..stored_golden import Golden

SAMPLES = "input.samples"
STATES = "input.encoder_states"
PROJECTED = "model.decoder.proj"  # the encoder's states, at the decoder's width
ENCODER_PATHS = ("front_end", "model.encoder", PROJECTED)


@dataclass(frozen=True, kw_only=True)
class SpeechInputs(DecodingInputs):
    audio: str  # the clip's name
    language: str
    punctuation: bool
    dither: bool
    samples: Tensor | None  # One of these two is given.
    states: Tensor | None = None

    def as_json(self) -> dict[str, Any]:
        clip = {"audio": self.audio, "language": self.language, "punctuation": self.punctuation, "dither": self.dither}
        return clip | self.decoding.as_json()

    def tensors(self) -> dict[str, Tensor]:
        heard = {SAMPLES: self.samples, STATES: self.states}
        return super().tensors() | {key: values for key, values in heard.items() if values is not None}

    @property
    def lacks_encoder(self) -> bool:
        return self.states is not None


class SpeechRun(DecodingRun):
    task = SpeechModel.task
    argument = "audio"
    logits_path = "proj_out"
    input_tensors = (SAMPLES, STATES)
    only_add_matrices = (RelativeAttention,)
    llama_refusal = "llama.cpp cannot run a speech model; compare a transcribe.cpp dump folder instead"
    module: CohereAsr
    inputs: SpeechInputs

    @classmethod
    def check_given(cls, model: AnyModel, given: Given) -> None:
        if given.arguments() != ["encoder_states"]:
            super().check_given(model, given)
        others = set(given.options()) - set(cls.options)
        require(not others, f"{model.name} is a speech model, so it takes no {', '.join(sorted(others))}")

    @classmethod
    def start(cls, model: AnyModel, given: Given) -> Self:
        assert isinstance(model, SpeechModel)
        config = model.config
        advice = "load it without encoder=False, or give encoder_states"
        require(config.encoder or given.audio is None, f"a golden of a clip needs the whole model; {advice}")
        prompt_ids = model.prompt_ids(given.language, given.punctuation)
        inputs = SpeechInputs(
            audio="" if given.audio is None else clip_name(given.audio),
            language=model.language_code(given.language),
            punctuation=given.punctuation,
            dither=given.dither,
            decoding=new_decoding(prompt_ids, given, config.max_position_embeddings, config.vocab_size),
            samples=None if given.audio is None else torch.from_numpy(read_chunk(given.audio)),
            states=None if given.encoder_states is None else _as_states(given.encoder_states, config.hidden_size),
        )
        return cls(model, inputs)

    @classmethod
    def for_decoder(cls, golden: "Golden") -> "Golden":
        inputs = golden.about.inputs
        assert isinstance(inputs, SpeechInputs)
        if inputs.lacks_encoder:
            return golden
        require(PROJECTED in golden.stored, f"{golden.path}: it has no {PROJECTED}, so it needs the encoder")
        order = [key for key in golden.about.order if not key.startswith(ENCODER_PATHS)]
        require(order, f"{golden.path}: it has no tensor of the decoder, so it needs the encoder")
        inputs = replace(inputs, samples=None, states=golden[PROJECTED])
        return replace(golden, about=replace(golden.about, inputs=inputs, order=order))

    @classmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> SpeechInputs:
        inputs.expect({"punctuation": (True, False)})
        if inputs.raw("dither") not in (True, False):
            raise inputs.wrong("dither", "true or false")
        return SpeechInputs(
            audio=inputs.get("audio", str, ""),
            language=inputs.get("language", str, ""),
            punctuation=bool(inputs.raw("punctuation", True)),
            dither=bool(inputs.raw("dither")),
            samples=None if STATES in stored else _read_samples(stored),
            states=_read_states(stored[STATES]) if STATES in stored else None,
            decoding=read_decoding(inputs, stored.get(cls.logits_path)),
        )

    @classmethod
    def export(
        cls, golden: "Golden", path: Path, model: Source | None, revision: str | None, base: Source | None
    ) -> None:
        require_dump_folder(path)
        write_dump(golden, golden.open_model(model, revision=revision, base=base), path)

    def run_passes(self) -> None:
        decoder = self.module.model.decoder
        memory = decoder.remember(self._states(decoder.norm.weight.dtype))
        self.decode(lambda ids, cache: self.module(ids, memory=memory, cache=cache), self.module.new_cache)

    def _states(self, dtype: torch.dtype) -> Tensor:
        if self.inputs.states is not None:
            width = self.module.config.hidden_size
            return _as_states(self.inputs.states, width)[None].to(self.model.device, dtype)
        assert self.inputs.samples is not None
        samples = self.inputs.samples[None].to(self.model.device, at_least_float32(dtype))
        features = self.module.front_end(samples, None, self.inputs.dither)
        # Without the last frame, which is padding, no mask is needed and every value is one that ports agree on.
        frames = samples.shape[1] // HOP
        states = self.module.model.encoder(features[:, :frames].to(dtype))
        return run_where_it_lies(self.module.model.decoder.proj, states)


def _as_states(given: Tensor, width: int) -> Tensor:
    states = given[0] if given.ndim == 3 and len(given) == 1 else given
    fits = states.ndim == 2 and len(states) > 0 and states.shape[1] == width
    cause = f"the encoder's states must be [frames, {width}], as {PROJECTED} gives them"
    require(fits, f"{cause}, not {list(given.shape)}")
    require(states.isfinite().all(), "the encoder's states hold NaN or infinity")
    return states if states.dtype == torch.float64 else states.float()


def _read_states(states: Stored) -> Tensor:
    require(states.kind in ("F32", "F64") and len(states.shape) == 2, f"{STATES} must be rows of F32 values")
    return states.read(PLAIN_TYPES[states.kind])


def _read_samples(stored: Mapping[str, Stored]) -> Tensor:
    require(SAMPLES in stored, f"the tensor {SAMPLES} is missing")
    samples = stored[SAMPLES]
    is_clip = samples.kind in ("F32", "F64") and len(samples.shape) == 1 and MIN_SAMPLES <= samples.numel <= CHUNK
    require(is_clip, f"{SAMPLES} must be one row of {MIN_SAMPLES} to {CHUNK:,} F32 values")
    return samples.read(PLAIN_TYPES[samples.kind])
