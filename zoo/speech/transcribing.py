"""Transcription."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypedDict, Unpack, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from refzoo.arguments import are_ids, require_count
from refzoo.batching import TokenRow, groups
from refzoo.decoding import Decoded, NonFiniteLogits, generate_tokens
from refzoo.loaders.plain_numbers import plain_tree
from refzoo.loaders.progress import progress
from refzoo.model import Model
from refzoo.models import CohereAsr, CohereAsrConfig, ModelConfig
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.log_mel import HOP, SAMPLE_RATE
from refzoo.watching import explain_non_finite

from .audio import Audio, Rate, chunks, clip_name, is_one_clip, is_silent, read_chunk
from .transcript import Chunk, Transcript, clock, loops

PROMPT = (
    "▁ <|startofcontext|> <|startoftranscript|> <|emo:undefined|> <|{0}|> <|{0}|> "
    "<|{1}|> <|noitn|> <|notimestamp|> <|nodiarize|>"
)
UNSPACED = ("ja", "zh")


class TranscribeOptions(TypedDict, total=False):
    """The keywords of `transcribe`, for its overloads."""

    sample_rate: Rate | None
    max_new_tokens: int | None
    batch_size: int
    dither: bool


class Piece(NamedTuple):
    """The sound of one chunk."""

    clip: int  # its clip's place in the list
    start: int  # in samples
    samples: np.ndarray


@dataclass(frozen=True)
class ClipRow(TokenRow):
    clip: np.ndarray

    @property
    def kind(self) -> tuple[int, int]:
        """The outputs that read the audio are not cut to each row's length, so a batch has no padding."""
        return len(self.clip), len(self.ids)

    @property
    def size(self) -> int:
        return len(self.clip) // HOP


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

    # To a type checker a file's name is also a sequence of names, so the overload for one clip must come first.
    @overload
    def transcribe(  # type: ignore[overload-overlap]
        self, audio: Audio, language: str = ..., punctuation: bool = ..., **options: Unpack[TranscribeOptions]
    ) -> Transcript: ...
    @overload
    def transcribe(
        self, audio: Sequence[Audio], language: str = ..., punctuation: bool = ..., **options: Unpack[TranscribeOptions]
    ) -> list[Transcript]: ...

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
    ) -> Transcript | list[Transcript]:
        """A `Transcript` of a file, an array, a tensor or a pair (samples, rate). A list gives a list.

        `sample_rate` is that of bare arrays, 16,000 by default. `max_new_tokens` holds for each chunk,
        and defaults to all that the decoder has room for. `batch_size` counts chunks.
        """
        language = self.language_code(language)
        prompt = self.prompt_ids(language, punctuation)
        room = self.config.max_position_embeddings - len(prompt)
        require_count("batch_size", batch_size)
        wanted = require_count("max_new_tokens", room if max_new_tokens is None else max_new_tokens)
        limit = min(room, wanted)

        clips = cast(Sequence[Audio], [audio] if is_one_clip(audio) else audio)
        pieces = (Piece(index, *cut) for index, clip in enumerate(clips) for cut in chunks(clip, sample_rate))
        found: list[list[Chunk]] = [[] for _ in clips]
        with progress("Transcribing", "s of audio") as bar:
            for batch in groups(pieces, lambda batch: len(batch) <= batch_size):
                rows = self._decode([piece.samples for piece in batch], prompt, limit, dither)
                for piece, row in zip(batch, rows, strict=True):
                    chunk = self._chunk(piece, row, limit_is_context=limit == room)
                    if chunk.warning:
                        place = f"{clip_name(clips[piece.clip])}: the chunk at {clock(chunk.start)}"
                        warnings.warn(f"{place} {chunk.warning}", stacklevel=2)
                    found[piece.clip].append(chunk)
                    bar.update(round(chunk.end - chunk.start))
        transcripts = [_joined(clip_chunks, language, prompt) for clip_chunks in found]
        return transcripts[0] if is_one_clip(audio) else transcripts

    def input_rows(self, given: object) -> dict[str, TokenRow]:
        """The decoder reads the English prompt, or the ids in a dict with `audio` and `ids`."""
        fields = given if isinstance(given, Mapping) else {"audio": given}
        require("audio" in fields and fields.keys() <= {"audio", "ids"}, "give a clip, or a dict with audio and ids")
        ids = plain_tree(fields.get("ids", self.prompt_ids()))
        fits = are_ids(ids, self.config.vocab_size, self.config.max_position_embeddings)
        require(fits, "ids must be tokens that fit")
        return {"": ClipRow(ids, read_chunk(cast(Audio, fields["audio"])))}

    def _forward(self, ids: Tensor, rows: Sequence[TokenRow], needs_output: bool) -> Tensor:
        memory = self.module.encode(*pad_clips([cast(ClipRow, row).clip for row in rows], self.device))
        return self.module(ids, memory, keep=None if needs_output else ids[:, :0])

    def language_code(self, language: str) -> str:
        """`EN` and `en-US` are `en`. The vocabulary has more languages, which the model gets fluently wrong."""
        code = re.split("[-_]", str(language).strip().lower())[0]
        known = self.config.languages
        require(code in known, f"the language {language!r} is not one of this checkpoint's: {', '.join(known)}")
        return code

    def prompt_ids(self, language: str = "en", punctuation: bool = True) -> list[int]:
        pieces = PROMPT.format(self.language_code(language), "pnc" if punctuation else "nopnc").split()
        return self._within_vocabulary([self.tokenizer.token_id(piece) for piece in pieces])

    def _within_vocabulary(self, ids: list[int]) -> list[int]:
        require(max(ids) < self.config.vocab_size, "the tokenizer gives an id that the model's embedding lacks")
        return ids

    @property
    def end_ids(self) -> tuple[int, ...]:
        return self.tokenizer.end_ids or (self.tokenizer.token_id("<|endoftext|>"),)

    @torch.inference_mode()
    def _decode(self, clips: Sequence[np.ndarray], prompt: list[int], limit: int, dither: bool) -> list[Decoded]:
        def run(clips: Sequence[np.ndarray], ids: list[int], new_tokens: int) -> list[Decoded]:
            # A batch is padded to whole seconds, since a new width every time would fragment the heap.
            samples, lengths = pad_clips(clips, self.device, SAMPLE_RATE if len(clips) > 1 else 1)
            memory = self.module.encode(samples, lengths, dither)
            step = self._step(self.module, [len(ids)] * len(clips), new_tokens, memory=memory)
            prompts = torch.tensor([ids] * len(clips), device=self.device)
            return generate_tokens(step, prompts, new_tokens, self.end_ids)

        try:
            return run(clips, prompt, limit)
        except NonFiniteLogits as error:
            run_again = partial(run, [clips[error.row]], prompt + error.token_ids, 1)
            raise RefzooError(explain_non_finite(self.module, run_again)) from None

    def _chunk(self, piece: Piece, row: Decoded, limit_is_context: bool) -> Chunk:
        ended = row.stop_reason == "end_token"
        text_ids = row.token_ids[:-1] if ended else row.token_ids
        silent = is_silent(piece.samples)
        return Chunk(
            start=piece.start / SAMPLE_RATE,
            end=(piece.start + len(piece.samples)) / SAMPLE_RATE,
            text="" if silent else self.tokenizer.decode(text_ids, skip_special_tokens=True).strip(),
            token_ids=row.token_ids,
            stop_reason="context" if limit_is_context and not ended else row.stop_reason,
            looped=loops(row.token_ids),
            silent=silent,
        )


def _joined(clip_chunks: list[Chunk], language: str, prompt: list[int]) -> Transcript:
    space = "" if language in UNSPACED else " "
    text = space.join(chunk.text for chunk in clip_chunks if chunk.text)
    token_ids = [token for chunk in clip_chunks for token in chunk.token_ids]
    return Transcript(text, token_ids, clip_chunks, language, prompt)
