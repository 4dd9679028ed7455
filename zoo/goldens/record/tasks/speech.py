"""The golden of a speech model: one clip through the encoder, and the first tokens of its transcript."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.models import CohereAsr
from refzoo.models.conformer import RelativeAttention
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import require
from refzoo.ops.log_mel import HOP, MIN_SAMPLES
from refzoo.ops.norms import at_least_float32
from refzoo.speech.audio import CHUNK, Audio, clip_name, read_chunk
from refzoo.speech.transcribing import SpeechModel

from .decoding import DecodingInputs, DecodingRun, new_decoding, read_decoding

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

    def tensors(self) -> dict[str, Tensor]:
        heard = {SAMPLES: self.samples, STATES: self.states}
        return super().tensors() | {key: values for key, values in heard.items() if values is not None}

    @property
    def lacks_encoder(self) -> bool:
        return self.states is not None


class SpeechRun(DecodingRun):
    task = SpeechModel.task
    logits_path = "proj_out"
    only_add_matrices = (RelativeAttention,)
    module: CohereAsr
    inputs: SpeechInputs

    @classmethod
    def start(
        cls,
        model: SpeechModel,
        steps: int,
        language: str,
        punctuation: bool,
        dither: bool,
        audio: Audio | None = None,
        encoder_states: Tensor | None = None,
        step_ids: list[int] | None = None,
    ) -> Self:
        require((audio is None) != (encoder_states is None), "a speech model takes --audio or --encoder-states")
        config = model.config
        advice = "load it without encoder=False, or give encoder_states"
        require(config.encoder or audio is None, f"a golden of a clip needs the whole model; {advice}")
        prompt_ids = model.prompt_ids(language, punctuation)
        inputs = SpeechInputs(
            audio="" if audio is None else os.path.basename(clip_name(audio)),
            language=model.language_code(language),
            punctuation=punctuation,
            dither=dither,
            decoding=new_decoding(prompt_ids, steps, step_ids, config.max_position_embeddings, config.vocab_size),
            samples=None if audio is None else torch.from_numpy(read_chunk(audio)),
            states=None if encoder_states is None else _as_states(encoder_states, config.hidden_size),
        )
        return cls(model, inputs)

    @classmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> SpeechInputs:
        inputs.expect({"punctuation": (True, False), "dither": (True, False)})
        samples = None if STATES in stored else _read_floats(stored, SAMPLES, axes=1)
        require(samples is None or MIN_SAMPLES <= len(samples) <= CHUNK, f"{SAMPLES} is too short or too long")
        return SpeechInputs(
            audio=inputs.get("audio", str, ""),
            language=inputs.get("language", str, ""),
            punctuation=bool(inputs.raw("punctuation", True)),
            dither=bool(inputs.raw("dither")),
            samples=samples,
            states=_read_floats(stored, STATES, axes=2) if STATES in stored else None,
            decoding=read_decoding(inputs, stored.get(cls.logits_path)),
        )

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


def _read_floats(stored: Mapping[str, Stored], key: str, axes: int) -> Tensor:
    is_sound = key in stored and stored[key].kind in ("F32", "F64") and len(stored[key].shape) == axes
    require(is_sound, f"the tensor {key} is missing, or has the wrong type or shape")
    return stored[key].read(PLAIN_TYPES[stored[key].kind])
