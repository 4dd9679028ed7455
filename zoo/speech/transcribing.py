"""Transcription."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from refzoo.loaders.progress import progress
from refzoo.models import CohereAsr, CohereAsrConfig, ModelConfig
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.log_mel import SAMPLE_RATE

from ..arguments import require_count
from ..batching import groups
from ..decoding import Decoded, NonFiniteLogits, generate_tokens
from ..hooks import explain_non_finite
from ..model import Model
from .audio import Audio, Rate, as_clips, chunks, clip_name, is_one_clip, is_silent
from .transcript import Chunk, Transcript, clock, loops

PROMPT = (
    "▁ <|startofcontext|> <|startoftranscript|> <|emo:undefined|> <|{0}|> <|{0}|> "
    "<|{1}|> <|noitn|> <|notimestamp|> <|nodiarize|>"
)
UNSPACED = ("ja", "zh")


def pad_clips(
    clips: Sequence[np.ndarray], device: torch.device | str = "cpu", multiple: int = 1
) -> tuple[Tensor, Tensor]:
    """Samples [B, N], with N a multiple of `multiple`, and their lengths [B]."""
    samples = pad_sequence([torch.from_numpy(clip) for clip in clips], batch_first=True)
    samples = F.pad(samples, (0, -samples.shape[1] % multiple))
    return samples.to(device), torch.tensor([len(clip) for clip in clips], device=device)


class SpeechModel(Model[CohereAsr, CohereAsrConfig]):
    task = "speech"
    command = "transcribe"

    @classmethod
    def _without_encoder(cls, config: ModelConfig) -> ModelConfig:
        assert isinstance(config, CohereAsrConfig)
        return replace(config, encoder=None)

    def transcribe(
        self,
        audio: Audio | Sequence[Audio],
        language: str = "en",
        punctuation: bool = True,
        *,
        sample_rate: Rate | None = None,
        max_new_tokens: int | None = None,
        batch_size: int = 4,
        dither: bool = True,
    ) -> Any:
        """A `Transcript` of a file, an array, a tensor or a pair (samples, rate). A list gives a list.

        `sample_rate` is that of bare arrays, 16,000 by default. `max_new_tokens` holds for each chunk,
        and defaults to all that the decoder has room for. `batch_size` counts chunks.
        """
        language, prompt = self.language_code(language), self.prompt_ids(language, punctuation)
        room = self.config.max_position_embeddings - len(prompt)
        require_count("batch_size", batch_size)
        require_count("max_new_tokens", room if max_new_tokens is None else max_new_tokens)
        limit = min(room, int(max_new_tokens or room))
        clips = as_clips(audio)
        pieces = ((index, *chunk) for index, clip in enumerate(clips) for chunk in chunks(clip, sample_rate))
        found: list[list[Chunk]] = [[] for _ in clips]
        with progress("Transcribing", "s of audio") as bar:
            for batch in groups(pieces, lambda batch: len(batch) <= batch_size):
                rows = self._decode([samples for _, _, samples in batch], prompt, limit, dither)
                for (index, start, samples), row in zip(batch, rows, strict=True):
                    chunk = self._chunk(start, samples, row, at_context=limit != max_new_tokens)
                    if chunk.warning:
                        place = f"{clip_name(clips[index])}: the chunk at {clock(chunk.start)}"
                        warnings.warn(f"{place} {chunk.warning}; its text is kept as it came", stacklevel=2)
                    found[index].append(chunk)
                    bar.update(round(chunk.end - chunk.start))
        space = "" if language in UNSPACED else " "
        transcripts = [
            Transcript(
                space.join(c.text for c in parts if c.text),
                [t for c in parts for t in c.token_ids],
                parts,
                language,
                prompt,
            )
            for parts in found
        ]
        return transcripts[0] if is_one_clip(audio) else transcripts

    def language_code(self, language: str) -> str:
        """`EN` and `en-US` are `en`. The vocabulary has more languages, which the model gets fluently wrong."""
        code, known = re.split("[-_]", str(language).strip().lower())[0], self.config.languages
        require(code in known, f"the language {language!r} is not one of this checkpoint's: {', '.join(known)}")
        return code

    def prompt_ids(self, language: str = "en", punctuation: bool = True) -> list[int]:
        pieces = PROMPT.format(self.language_code(language), "pnc" if punctuation else "nopnc").split()
        return [self.tokenizer.token_id(piece) for piece in pieces]

    @property
    def end_ids(self) -> tuple[int, ...]:
        return self.tokenizer.end_ids or (self.tokenizer.token_id("<|endoftext|>"),)

    @torch.inference_mode()
    def _decode(self, clips: Sequence[np.ndarray], prompt: list[int], limit: int, dither: bool) -> list[Decoded]:
        def start(clips: Sequence[np.ndarray], ids: list[int], tokens: int) -> list[Decoded]:
            # Whole seconds: with a new width for every batch, the heap fragments and memory creeps up.
            padded = pad_clips(clips, self.device, SAMPLE_RATE if len(clips) > 1 else 1)
            memory = self.module.encode(*padded, dither)
            step = self._step(self.module, [len(ids)] * len(clips), tokens, memory=memory)
            return generate_tokens(step, torch.tensor([ids] * len(clips), device=self.device), tokens, self.end_ids)

        try:
            return start(clips, prompt, limit)
        except NonFiniteLogits as error:
            again = partial(start, [clips[error.row]], prompt + error.token_ids, 1)
            raise RefzooError(explain_non_finite(self.module, again)) from None

    def _chunk(self, start: int, samples: np.ndarray, row: Decoded, at_context: bool) -> Chunk:
        ended = row.stop_reason == "end_token"
        text = self.tokenizer.decode(row.token_ids[:-1] if ended else row.token_ids, skip_special_tokens=True).strip()
        reason = "context" if at_context and not ended else row.stop_reason
        end = start + len(samples)
        return Chunk(
            start / SAMPLE_RATE,
            end / SAMPLE_RATE,
            text,
            row.token_ids,
            reason,
            loops(row.token_ids),
            is_silent(samples),
        )
