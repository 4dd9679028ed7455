"""Training and measuring the models that predict tokens: text and speech."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizers.messages import CHAT_ROLES, Message, content_text
from refzoo.ops.errors import require

from ..batching import pad_right
from ..extras import require_extra
from ..speech.audio import chunks, read_audio
from ..speech.transcribing import pad_clips
from ..steps import PREFILL_TOKENS
from .data_files import Data, boolean, read_rows
from .losses import IGNORED, next_token_loss
from .metrics import error_rates
from .task import Batch, Task

SAMPLES_PER_STATE = 1280


@dataclass(frozen=True)
class TokenExample:
    place: str
    ids: list[int]
    labels: list[int]  # the ids, with IGNORED where a token is given and not scored

    @property
    def weight(self) -> int:
        return sum(label != IGNORED for label in self.labels[1:])

    @property
    def size(self) -> int:
        return len(self.ids)

    @property
    def identity(self) -> object:
        return self.ids, self.labels


class LabelledIds(NamedTuple):
    ids: list[int]
    labels: list[int]


class TokenTask(Task):
    def batch(self, examples: Sequence[Any]) -> Batch:
        ids = pad_right([example.ids for example in examples], 0, self.model.device)
        return {"ids": ids, "labels": pad_right([example.labels for example in examples], IGNORED, self.model.device)}

    def bound(self, module: Any, batch: Batch) -> dict[str, Any]:
        """What the module takes besides the ids."""
        return {}

    def loss(self, module: Any, batch: Batch) -> Tensor:
        ids = batch["ids"]
        labels = batch["labels"]
        start = int((labels[:, 1:] != IGNORED).any(0).int().argmax())  # A prompt that no row scores needs no logits.
        keep = torch.arange(start, ids.shape[1], device=ids.device).expand(len(ids), -1)
        return next_token_loss(module(ids, keep=keep, **self.bound(module, batch)), labels[:, start:])

    @torch.no_grad()
    def scored(self, example: TokenExample) -> Iterator[tuple[Tensor, Tensor]]:
        """Log-probabilities [n, V] and their labels [n], a piece at a time."""
        module = self.model.module
        batch = self.batch([example])
        cache = module.new_cache(1, len(example.ids))
        bound = self.bound(module, batch)
        for ids, labels in zip(
            batch["ids"][:, :-1].split(PREFILL_TOKENS, 1), batch["labels"][0, 1:].split(PREFILL_TOKENS), strict=True
        ):
            keep = (labels != IGNORED).nonzero().T
            logits = module(ids, cache=cache, keep=keep, **bound)[0]
            require(logits.isfinite().all(), f"{example.place}: the model's logits are not finite")
            yield logits.float().log_softmax(-1), labels[keep[0]]

    def change(self, example: TokenExample, index: int, before: int, after: int) -> dict[str, Any]:
        (was,) = self.model.tokenizer.pieces([before])
        (now,) = self.model.tokenizer.pieces([after])
        return {"place": f"{example.place}, scored token {index}", "before": was, "after": now}

    def probabilities(self, example: TokenExample) -> Tensor:
        return torch.cat([log_p.exp().cpu() for log_p, _ in self.scored(example)])


class TextTask(TokenTask):
    def read(self, data: Data, purpose: str = "train") -> list[TokenExample]:
        def examples(row: Mapping[str, Any], place: str) -> Iterator[TokenExample]:
            require(
                "questions" not in row and "label" not in row,
                "this is a decision row; to train a head for it, add --task decision",
            )
            require(("text" in row) != ("messages" in row), "a row needs either text or messages")
            sequences = self._chat(row) if "messages" in row else [self._plain(row["text"], purpose)]
            for ids, labels in sequences:
                yield TokenExample(place, self.model.prompt_ids(ids), labels)

        return read_rows(data, ("text",)).parse(examples)

    def _plain(self, text: str, purpose: str) -> LabelledIds:
        """Training adds the end token where there is none, so that the model learns where a text stops."""
        require(isinstance(text, str) and text.strip(), "text must be a string that is not empty")
        tokenizer = self.model.tokenizer
        self.model.refuse_overflow(text)
        ids = tokenizer.encode_framed(text)
        if purpose == "train" and not tokenizer.is_ended(ids):
            ids += tokenizer.end_ids[:1]
        require(len(ids) > 1, "the text is one token, which leaves nothing to predict")
        return LabelledIds(ids, ids)

    def _chat(self, row: Mapping[str, Any]) -> list[LabelledIds]:
        """Each reply follows the prompt that `chat` would give. Turns share a sequence if the template lets them."""
        tokenizer = self.model.tokenizer
        messages = _messages(row)
        options = {key: row[key] for key in ("tools", "documents", "enable_thinking") if key in row}
        tokenizer.chat_prompt(messages, **options)  # This checks their contents.
        require(tokenizer.end_ids, "the checkpoint names no end token, so a reply cannot be ended")
        turns = [
            index
            for index, message in enumerate(messages)
            if index > 0 and message["role"] == "assistant" and message.get("weight") != 0
        ]
        require(turns, "no message has the role assistant and follows another, so there is nothing to train on")

        # The last turn is the longest, so a chat that is too long is refused at once.
        exchanges = [self._exchange(messages[: turn + 1], options) for turn in reversed(turns)]
        sequences: list[LabelledIds] = []
        for given, reply in reversed(exchanges):
            labels = []
            if sequences and given[: len(sequences[-1].ids)] == sequences[-1].ids:
                labels = sequences.pop().labels
            unscored = [IGNORED] * (len(given) - len(labels))
            sequences.append(LabelledIds(given + reply, labels + unscored + reply))
        return sequences

    def _exchange(self, messages: Sequence[Message], options: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """The ids of the prompt for the final message, and those of that message up to its end token."""
        tokenizer = self.model.tokenizer
        prompt = tokenizer.chat_prompt(messages[:-1], **options)
        whole = tokenizer.chat_prompt(messages, add_generation_prompt=False, **options)
        if whole.startswith(prompt):
            text = whole.removeprefix(prompt)
        else:
            content = messages[-1].get("content")
            require(content is not None, "a reply has no content, and the chat template does not show where it starts")
            text = content_text(content)
        self.model.refuse_overflow(prompt + text)
        given = tokenizer.encode(prompt, add_special_tokens=False)
        reply = tokenizer.encode(text, add_special_tokens=False)
        ends = [index for index, token in enumerate(reply) if token in tokenizer.end_ids]
        reply = reply[: ends[-1] + 1] if ends else [*reply, tokenizer.end_ids[0]]
        self.model.prompt_ids(given + reply)  # This checks that they fit.
        return given, reply

    def measure(self, examples: Sequence[TokenExample]) -> dict[str, Any]:
        pieces = (piece for example in progress("Scoring", "rows", examples) for piece in self.scored(example))
        tokens = sum(example.weight for example in examples)
        loss = -sum(float(log_p.gather(1, labels[:, None]).double().sum()) for log_p, labels in pieces) / tokens
        return {"perplexity": math.exp(loss) if loss < 700 else math.inf, "loss": loss, "tokens": tokens}


def _messages(row: Mapping[str, Any]) -> list[Message]:
    listed = isinstance(row["messages"], list) and all(isinstance(message, Mapping) for message in row["messages"])
    require(listed, "messages must be a list of objects")
    messages: list[Message] = []
    for message in row["messages"]:
        role = str(message.get("role")).strip().lower()
        require(role in CHAT_ROLES, f"the role {role!r} is not one of {', '.join(CHAT_ROLES)}")
        messages.append({**message, "role": role})
    return messages


@dataclass(frozen=True)
class SpeechExample(TokenExample):
    audio: Any  # read again for each batch, so that a data set need not fit in memory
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


class SpeechTask(TokenTask):
    frozen = ("*.conv.norm", "*.pos_emb")

    def read(self, data: Data, purpose: str = "train") -> list[SpeechExample]:
        rows = read_rows(data, ("audio", "text"))
        model = self.model

        def examples(row: Mapping[str, Any], place: str) -> Iterator[SpeechExample]:
            punctuation = boolean(row.get("punctuation", True))
            require(row.get("audio") is not None and isinstance(row.get("text"), str), "a row needs audio and text")
            require(punctuation is not None, f"punctuation must be true or false, not {row.get('punctuation')!r}")
            audio = row["audio"]
            if isinstance(audio, str | os.PathLike):
                audio = rows.folder / os.path.expanduser(audio)
            language = model.language_code(row.get("language", "en"))
            lengths, checksums = zip(
                *((len(part), zlib.crc32(part.tobytes())) for _, part in chunks(audio)), strict=True
            )
            prompt = model.prompt_ids(language, punctuation)
            if purpose != "evaluate":
                require(len(lengths) == 1, "the clip is over 35 s; cut it, with its text, into shorter ones")
            reply = self._reply(row["text"].strip(), len(prompt), purpose)
            labels = [IGNORED] * len(prompt) + reply
            yield SpeechExample(
                place,
                prompt + reply,
                labels,
                audio,
                sum(lengths),
                sum(checksums),
                row["text"],
                language,
                bool(punctuation),
            )

        return rows.parse(examples)

    def _reply(self, text: str, prompt_length: int, purpose: str) -> list[int]:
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
        samples, lengths = pad_clips([read_audio(example.audio) for example in examples], self.model.device)
        return super().batch(examples) | {"samples": samples, "lengths": lengths}

    def bound(self, module: Any, batch: Batch) -> dict[str, Any]:
        return {"memory": module.encode(batch["samples"], batch["lengths"])}

    def measure(self, examples: Sequence[SpeechExample]) -> dict[str, Any]:
        require_extra("train", "a word error rate")

        def prompt(example: SpeechExample) -> tuple[str, bool]:
            return example.language, example.punctuation

        ordered = sorted(examples, key=prompt)
        transcripts = [
            transcript
            for options, group in groupby(ordered, prompt)
            for transcript in self.model.transcribe([example.audio for example in group], *options)
        ]
        flagged = sum(bool(chunk.warning) for transcript in transcripts for chunk in transcript.chunks)
        rates = error_rates([example.text for example in ordered], [transcript.text for transcript in transcripts])
        return rates | {"clips": len(examples), "flagged_chunks": flagged}
