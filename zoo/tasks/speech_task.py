"""Training and measuring a speech model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from torch import nn

from refzoo.batching import sorted_batches
from refzoo.data.fields import Fields
from refzoo.data.rows import Data, Rows, what_it_has
from refzoo.loaders.extras import require_extra
from refzoo.loaders.progress import progress
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import CohereAsr
from refzoo.models.conformer import SUBSAMPLING
from refzoo.ops.errors import require
from refzoo.ops.log_mel import HOP
from refzoo.ops.norms import FrozenBatchNorm
from refzoo.speech.audio import read_audio
from refzoo.speech.transcribing import SpeechModel, pad_clips

from .base_task import Batch, Purpose
from .clips import Clip, Spool, read_clip, require_whole
from .token_task import TokenExample, Tokens, TokenTask
from .trained_rows import fingerprint

SAMPLES_PER_STATE = SUBSAMPLING * HOP
CLIPS_AT_ONCE = 16


@dataclass(frozen=True)
class SpeechExample(TokenExample):
    clip: Clip
    text: str
    options: tuple[str, bool]  # its language and punctuation; clips that agree in these are transcribed together

    @property
    def size(self) -> int:
        return len(self.tokens.ids) + self.clip.samples // SAMPLES_PER_STATE

    @property
    def _content(self) -> object:
        return self.ids, self.clip.checksum


class Transcribed(NamedTuple):
    place: str
    reference: str
    hypothesis: str
    flagged_chunks: int
    language: str


class SpeechTask(TokenTask[SpeechModel, SpeechExample, Transcribed]):
    """`language` is for the rows that name none."""

    options = ("language",)
    shapes = (("audio", "text"),)
    telling_fields = ("channel", "lang", "locale", "source_lang", "target_lang")
    telling_advice = "a row is a whole mono clip, and --column language=NAME reads its language"

    def __init__(self, model: SpeechModel, language: str | None = None) -> None:
        super().__init__(model)
        self.language = language and model.language_code(language)
        self._folder = Path()
        self._spool = Spool()

    @property
    def frozen(self) -> tuple[str, ...]:
        """The batch norms must match their stored statistics, and the decoder's positions are a table of sinusoids."""
        module = unwrapped(self.model.module)
        positions = module.model.decoder.pos_emb
        parts = module.named_modules()
        return tuple(path for path, part in parts if isinstance(part, FrozenBatchNorm) or part is positions)

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        rows = super().rows(data, purpose)
        self._folder = rows.folder
        return rows

    def examples(self, row: Fields, place: str, purpose: Purpose) -> list[SpeechExample]:
        require("audio" in row and "text" in row, f"a row needs audio and text; {what_it_has(row)}")
        require(isinstance(row["text"], str), f"text must be a string, and this is a {type(row['text']).__name__}")
        punctuation = row.yes_or_no("punctuation", True)
        require(self.language or "language" in row, "it has no language; give --language (in Python, language=)")
        language = self.model.language_code(row.get("language", self.language))
        clip = read_clip(row, self._folder, self._spool)
        require_whole(clip, row)
        require(
            purpose == "evaluate" or clip.chunks == 1, "the clip is over 35 s; cut it, with its text, into shorter ones"
        )
        prompt = self.model.prompt_ids(language, punctuation)
        # Evaluation compares words, so it needs no tokens, and its text may be longer than the decoder's context.
        reply = [] if purpose == "evaluate" else self._reply(row["text"].strip(), len(prompt))
        return [SpeechExample(place, Tokens.of(prompt, reply), clip, row["text"], (language, punctuation))]

    def _reply(self, text: str, prompt_length: int) -> list[int]:
        tokenizer = self.model.tokenizer
        room = self.model.config.max_position_embeddings - prompt_length
        too_long = f"the text has over {room} tokens, and the decoder has room for {room}"
        require(not tokenizer.overflows(text, room), too_long)
        reply = [*tokenizer.encode(text, add_special_tokens=False), self.model.end_ids[0]]
        require(len(reply) <= room, too_long)
        return self.model._within_vocabulary(reply)

    def batch(self, examples: Sequence[SpeechExample]) -> Batch:
        clips = [read_audio(example.clip.audio) for example in examples]
        samples, lengths = pad_clips(clips, self.model.device)
        return super().batch(examples) | {"samples": samples, "lengths": lengths}

    def bound(self, module: nn.Module, batch: Batch) -> dict[str, object]:
        speech_module = cast(CohereAsr, unwrapped(module))
        return {"memory": speech_module.encode(batch["samples"], batch["lengths"])}

    def fingerprints(self, example: SpeechExample) -> Sequence[str]:
        return [fingerprint(example.clip.checksum, example.clip.samples)]

    def judge(self, examples: Sequence[SpeechExample]) -> list[Transcribed]:
        require_extra("train", "a word error rate", only=["jiwer"])
        if any(example.options[0] == "en" for example in examples):
            require_extra("train", "a word error rate in English", only=["whisper_normalizer"])
        heard = {}
        sizes = [example.size for example in examples]
        batches = sorted_batches(sizes, CLIPS_AT_ONCE, math.inf, kinds=[example.options for example in examples])
        for group in progress("Evaluating", "batches", list(batches)):
            clips = [examples[index].clip.audio for index in group]
            transcripts = self.model.transcribe(clips, *examples[group[0]].options)
            for index, transcript in zip(group, transcripts, strict=True):
                example = examples[index]
                flagged = sum(bool(chunk.warning) for chunk in transcript.chunks)
                heard[index] = Transcribed(example.place, example.text, transcript.text, flagged, example.options[0])
        return [heard[index] for index in range(len(examples))]
