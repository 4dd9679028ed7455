"""Training and measuring a speech model."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import nn

from refzoo.loaders.extras import require_extra
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import CohereAsr
from refzoo.models.conformer import SUBSAMPLING
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.log_mel import HOP
from refzoo.ops.norms import FrozenBatchNorm

from ..speech.audio import Audio, chunks, read_audio
from ..speech.transcribing import SpeechModel, pad_clips
from ..speech.transcript import Transcript
from .base_task import Batch, Purpose
from .data_files import Data, boolean, read_rows
from .losses import IGNORED
from .metrics import error_rates
from .token_task import TokenExample, TokenTask

SAMPLES_PER_STATE = SUBSAMPLING * HOP


@dataclass(frozen=True)
class SpeechExample(TokenExample):
    audio: Audio  # It is read again for each batch, so that a data set need not fit in memory.
    samples: int
    checksum: int
    text: str
    language: str
    punctuation: bool

    @property
    def size(self) -> int:
        return len(self.ids) + self.samples // SAMPLES_PER_STATE

    @property
    def identity(self) -> object:
        return self.ids, self.checksum


class ClipFacts(NamedTuple):
    chunks: int
    samples: int
    checksum: int


class SpeechTask(TokenTask[SpeechModel, SpeechExample]):
    @property
    def frozen(self) -> tuple[str, ...]:
        """The batch norms go with their stored statistics, and the decoder's positions are a table of sinusoids."""
        module = unwrapped(self.model.module)
        positions = module.model.decoder.pos_emb
        parts = module.named_modules()
        return tuple(path for path, part in parts if isinstance(part, FrozenBatchNorm) or part is positions)

    def read(self, data: Data, purpose: Purpose = "train") -> list[SpeechExample]:
        rows = read_rows(data, ("audio", "text"))
        return rows.parse(lambda row, place: [self._example(row, place, rows.folder, purpose)])

    def _example(self, row: Mapping[str, Any], place: str, folder: Path, purpose: Purpose) -> SpeechExample:
        require(row.get("audio") is not None and isinstance(row.get("text"), str), "a row needs audio and text")
        punctuation = boolean(row.get("punctuation", True))
        if punctuation is None:
            raise RefzooError(f"punctuation must be true or false, not {row['punctuation']!r}")
        language = self.model.language_code(row.get("language", "en"))

        audio = row["audio"]
        if isinstance(audio, str | os.PathLike):
            audio = folder / os.path.expanduser(audio)
        clip = _read_through(audio)
        if purpose != "evaluate":
            require(clip.chunks == 1, "the clip is over 35 s; cut it, with its text, into shorter ones")

        prompt = self.model.prompt_ids(language, punctuation)
        reply = self._reply(row["text"].strip(), len(prompt), purpose)
        return SpeechExample(
            place=place,
            ids=prompt + reply,
            labels=[IGNORED] * len(prompt) + reply,
            audio=audio,
            samples=clip.samples,
            checksum=clip.checksum,
            text=row["text"],
            language=language,
            punctuation=punctuation,
        )

    def _reply(self, text: str, prompt_length: int, purpose: Purpose) -> list[int]:
        """Evaluation compares words, so there a text may be longer than the decoder's context."""
        tokenizer = self.model.tokenizer
        room = self.model.config.max_position_embeddings - prompt_length
        if tokenizer.overflows(text, room):
            require(purpose == "evaluate", f"the text has over {room} tokens, and the decoder has room for {room}")
            return [self.model.end_ids[0]]
        reply = [*tokenizer.encode(text, add_special_tokens=False), self.model.end_ids[0]]
        if purpose != "evaluate":
            require(len(reply) <= room, f"the text has {len(reply)} tokens, and the decoder has room for {room}")
        return reply

    def batch(self, examples: Sequence[SpeechExample]) -> Batch:
        clips = [read_audio(example.audio) for example in examples]
        samples, lengths = pad_clips(clips, self.model.device)
        return super().batch(examples) | {"samples": samples, "lengths": lengths}

    def bound(self, module: nn.Module, batch: Batch) -> dict[str, object]:
        listener = cast(CohereAsr, unwrapped(module))
        return {"memory": listener.encode(batch["samples"], batch["lengths"])}

    def measure(self, examples: Sequence[SpeechExample]) -> Mapping[str, float]:
        require_extra("train", "a word error rate", only=["jiwer"])
        ordered = sorted(examples, key=_prompt_options)
        transcripts: list[Transcript] = []
        for (language, punctuation), group in groupby(ordered, _prompt_options):
            transcripts += self.model.transcribe([example.audio for example in group], language, punctuation)
        rates = error_rates([example.text for example in ordered], [transcript.text for transcript in transcripts])
        flagged = sum(bool(chunk.warning) for transcript in transcripts for chunk in transcript.chunks)
        return rates | {"clips": len(examples), "flagged_chunks": flagged}


def _read_through(audio: Audio) -> ClipFacts:
    """Reads the whole clip, so that a damaged one is found before training starts."""
    lengths = []
    checksum = 0
    for _, samples in chunks(audio):
        lengths.append(len(samples))
        checksum += zlib.crc32(samples.tobytes())
    return ClipFacts(len(lengths), sum(lengths), checksum)


def _prompt_options(example: SpeechExample) -> tuple[str, bool]:
    """Clips that agree in these can be transcribed in one call."""
    return example.language, example.punctuation
