"""Training and measuring a speech model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from torch import nn

from refzoo.loaders.extras import require_extra
from refzoo.loaders.progress import progress
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import CohereAsr
from refzoo.models.conformer import SUBSAMPLING
from refzoo.ops.errors import require
from refzoo.ops.log_mel import HOP
from refzoo.ops.norms import FrozenBatchNorm

from ..batching import groups
from ..speech.audio import Audio, read_audio
from ..speech.transcribing import SpeechModel, pad_clips
from .base_task import Batch, Purpose
from .clips import Clip, Spool, read_clip
from .data_files import Data, Rows, what_it_has
from .error_rates import Edits, edits_of, error_rates, rate_intervals
from .fields import Fields
from .token_task import TokenExample, Tokens, TokenTask

SAMPLES_PER_STATE = SUBSAMPLING * HOP
CLIPS_AT_ONCE = 16


@dataclass(frozen=True)
class SpeechExample(TokenExample):
    clip: Clip
    text: str
    language: str
    punctuation: bool

    @property
    def audio(self) -> Audio:
        return self.clip.audio

    @property
    def size(self) -> int:
        return len(self.tokens.ids) + self.clip.samples // SAMPLES_PER_STATE

    @property
    def _content(self) -> object:
        return self.ids, self.clip.checksum


class Heard(NamedTuple):
    place: str
    reference: str
    hypothesis: str
    edits: dict[str, Edits]
    flagged_chunks: int

    @property
    def prediction(self) -> dict[str, object]:
        rates = {rate: self.edits[rate].made / max(self.edits[rate].out_of, 1) for rate in ("wer", "cer")}
        return {"place": self.place, "reference": self.reference, "hypothesis": self.hypothesis, **rates}


class SpeechTask(TokenTask[SpeechModel, SpeechExample, Heard]):
    shapes = (("audio", "text"),)

    def __init__(self, model: SpeechModel) -> None:
        super().__init__(model)
        self._folder = Path()
        self._spool = Spool()

    @property
    def frozen(self) -> tuple[str, ...]:
        """The batch norms go with their stored statistics, and the decoder's positions are a table of sinusoids."""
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
        language = self.model.language_code(row.get("language", "en"))
        clip = read_clip(row, self._folder, self._spool)
        if purpose != "evaluate":
            require(clip.chunks == 1, "the clip is over 35 s; cut it, with its text, into shorter ones")
        prompt = self.model.prompt_ids(language, punctuation)
        reply = self._reply(row["text"].strip(), len(prompt), purpose)
        return [SpeechExample(place, Tokens.of(prompt, reply), clip, row["text"], language, punctuation)]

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
        return self.model._within_vocabulary(reply)

    def batch(self, examples: Sequence[SpeechExample]) -> Batch:
        clips = [read_audio(example.audio) for example in examples]
        samples, lengths = pad_clips(clips, self.model.device)
        return super().batch(examples) | {"samples": samples, "lengths": lengths}

    def bound(self, module: nn.Module, batch: Batch) -> dict[str, object]:
        listener = cast(CohereAsr, unwrapped(module))
        return {"memory": listener.encode(batch["samples"], batch["lengths"])}

    def judge(self, examples: Sequence[SpeechExample]) -> list[Heard]:
        require_extra("train", "a word error rate", only=["jiwer"])

        def fits(group: list[int]) -> bool:
            first, last = examples[group[0]], examples[group[-1]]
            return len(group) <= CLIPS_AT_ONCE and _prompt_options(first) == _prompt_options(last)

        heard = {}
        order = sorted(range(len(examples)), key=lambda index: _prompt_options(examples[index]))
        for group in groups(progress("Evaluating", "clips", order), fits):
            clips = [examples[index].audio for index in group]
            transcripts = self.model.transcribe(clips, *_prompt_options(examples[group[0]]))
            for index, transcript in zip(group, transcripts, strict=True):
                example = examples[index]
                edits = edits_of(example.text, transcript.text)
                flagged = sum(bool(chunk.warning) for chunk in transcript.chunks)
                heard[index] = Heard(example.place, example.text, transcript.text, edits, flagged)
        return [heard[index] for index in range(len(examples))]

    def summarise(self, judged: Sequence[Heard]) -> Mapping[str, object]:
        edits = [clip.edits for clip in judged]
        return {
            **error_rates(edits),
            "clips": len(judged),
            "flagged_chunks": sum(clip.flagged_chunks for clip in judged),
            "intervals": rate_intervals(edits),
            "predictions": [clip.prediction for clip in judged],
        }


def _prompt_options(example: SpeechExample) -> tuple[str, bool]:
    """Clips that agree in these can be transcribed in one call."""
    return example.language, example.punctuation
