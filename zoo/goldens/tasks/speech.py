"""The golden of a speech model: one clip through the encoder, and the first tokens of its transcript."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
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


@dataclass(frozen=True, kw_only=True)
class SpeechInputs(DecodingInputs):
    audio: str  # the clip's name
    language: str
    punctuation: bool
    dither: bool
    samples: Tensor

    def as_json(self) -> dict[str, Any]:
        clip = {"audio": self.audio, "language": self.language, "punctuation": self.punctuation, "dither": self.dither}
        return clip | asdict(self.decoding)

    def tensors(self) -> dict[str, Tensor]:
        return {SAMPLES: self.samples}


class SpeechRun(DecodingRun):
    task = SpeechModel.task
    argument = "audio"
    logits_path = "proj_out"
    input_tensors = (SAMPLES,)
    only_add_matrices = (RelativeAttention,)
    llama_refusal = "llama.cpp cannot run a speech model; compare a transcribe.cpp dump folder instead"
    module: CohereAsr
    inputs: SpeechInputs

    @classmethod
    def start(cls, model: AnyModel, given: Given) -> Self:
        assert isinstance(model, SpeechModel)
        assert given.audio is not None
        require(model.config.encoder, "a golden needs the whole model; load it without encoder=False")
        prompt_ids = model.prompt_ids(given.language, given.punctuation)
        inputs = SpeechInputs(
            audio=clip_name(given.audio),
            language=model.language_code(given.language),
            punctuation=given.punctuation,
            dither=given.dither,
            decoding=new_decoding(prompt_ids, given.steps, model.config.max_position_embeddings),
            samples=torch.from_numpy(read_chunk(given.audio)),
        )
        return cls(model, inputs)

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
            samples=_read_samples(stored),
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
        dtype = decoder.norm.weight.dtype
        samples = self.inputs.samples[None].to(self.model.device, at_least_float32(dtype))
        features = self.module.front_end(samples, None, self.inputs.dither)
        # Without the last frame, which is padding, no mask is needed and every value is one that ports agree on.
        frames = samples.shape[1] // HOP
        states = self.module.model.encoder(features[:, :frames].to(dtype))
        memory = decoder.remember(decoder.proj(states))
        self.decode(lambda ids, cache: self.module(ids, memory=memory, cache=cache), self.module.new_cache)


def _read_samples(stored: Mapping[str, Stored]) -> Tensor:
    require(SAMPLES in stored, f"the tensor {SAMPLES} is missing")
    samples = stored[SAMPLES]
    is_clip = samples.kind in ("F32", "F64") and len(samples.shape) == 1 and MIN_SAMPLES <= samples.numel <= CHUNK
    require(is_clip, f"{SAMPLES} must be one row of {MIN_SAMPLES} to {CHUNK:,} F32 values")
    return samples.read(PLAIN_TYPES[samples.kind])
