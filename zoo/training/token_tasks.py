"""Training and measuring the models that predict tokens: text and speech."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizer import CHAT_ROLES
from refzoo.ops.errors import require

from ..audio import chunks, read_audio
from ..batching import pad_right
from ..extras import require_extra
from ..speech import pad_clips
from ..steps import PIECE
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


class TokenTask(Task):
    def batch(self, examples: Sequence[Any]) -> Batch:
        ids = pad_right([example.ids for example in examples], 0, self.model.device)
        return {"ids": ids, "labels": pad_right([example.labels for example in examples], IGNORED, self.model.device)}

    def bound(self, module: Any, batch: Batch) -> dict[str, Any]:
        """What the module takes besides the ids."""
        return {}

    def loss(self, module: Any, batch: Batch) -> Tensor:
        ids, labels = batch["ids"], batch["labels"]
        start = int((labels[:, 1:] != IGNORED).any(0).int().argmax())  # a prompt that no row scores needs no logits
        keep = torch.arange(start, ids.shape[1], device=ids.device).expand(len(ids), -1)
        return next_token_loss(module(ids, keep=keep, **self.bound(module, batch)), labels[:, start:])

    @torch.no_grad()
    def scored(self, example: TokenExample) -> Iterator[tuple[Tensor, Tensor]]:
        """Log-probabilities [n, V] and their labels [n], a piece at a time."""
        module, batch = self.model.module, self.batch([example])
        cache, bound = module.new_cache(1, len(example.ids)), self.bound(module, batch)
        for ids, labels in zip(batch["ids"][:, :-1].split(PIECE, 1), batch["labels"][0, 1:].split(PIECE), strict=True):
            keep = (labels != IGNORED).nonzero().T
            logits = module(ids, cache=cache, keep=keep, **bound)[0]
            require(logits.isfinite().all(), f"{example.place}: the model's logits are not finite")
            yield logits.float().log_softmax(-1), labels[keep[0]]

    def change(self, example: TokenExample, index: int, before: int, after: int) -> dict[str, Any]:
        (was,), (now,) = (self.model.tokenizer.pieces([token]) for token in (before, after))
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
            for ids, labels in self._chat(row) if "messages" in row else [self._plain(row["text"], purpose)]:
                yield TokenExample(place, self.model.prompt_ids(ids), labels)

        return read_rows(data, ("text",)).parse(examples)

    def _plain(self, text: Any, purpose: str) -> tuple[list[int], list[int]]:
        """Training adds the end token, so that the model learns where a text stops."""
        require(isinstance(text, str) and text.strip(), "text must be a string that is not empty")
        ids, ends = self.model.tokenizer.encode(text), self.model.tokenizer.end_ids
        ids += ends[:1] if purpose == "train" and ids[-1] not in ends else []
        require(len(ids) > 1, "the text is one token, which leaves nothing to predict")
        return ids, ids

    def _chat(self, row: Mapping[str, Any]) -> list[tuple[list[int], list[int]]]:
        """Each reply follows the prompt that `chat` would give. Turns share a sequence if the template lets them."""
        tokenizer, options = self.model.tokenizer, {key: row[key] for key in ("tools", "enable_thinking") if key in row}
        listed = isinstance(row["messages"], list) and all(isinstance(message, Mapping) for message in row["messages"])
        require(listed, "messages must be a list of objects")
        messages = [{**message, "role": str(message.get("role")).strip().lower()} for message in row["messages"]]
        for message in messages:
            require(
                message["role"] in CHAT_ROLES, f"the role {message['role']!r} is not one of {', '.join(CHAT_ROLES)}"
            )
        tokenizer.chat_prompt(messages, **options)  # checks their contents
        require(tokenizer.end_ids, "the checkpoint names no end token, so a reply cannot be ended")
        sequences: list[tuple[list[int], list[int]]] = []
        for turn in (
            index
            for index, message in enumerate(messages)
            if index and message["role"] == "assistant" and message.get("weight") != 0
        ):
            prompt = tokenizer.chat_prompt(messages[:turn], **options)
            whole = tokenizer.chat_prompt(messages[: turn + 1], add_generation_prompt=False, **options)
            given = tokenizer.encode(prompt, False)
            reply = tokenizer.encode(
                whole.removeprefix(prompt) if whole.startswith(prompt) else messages[turn].get("content"), False
            )
            ends = [index for index, token in enumerate(reply) if token in tokenizer.end_ids]
            reply = reply[: ends[-1] + 1] if ends else [*reply, tokenizer.end_ids[0]]
            goes_on = sequences and given[: len(sequences[-1][0])] == sequences[-1][0]
            labels = sequences.pop()[1] if goes_on else []
            sequences.append((given + reply, labels + [IGNORED] * (len(given) - len(labels)) + reply))
        require(sequences, "no message has the role assistant and follows another, so there is nothing to train on")
        return sequences

    def measure(self, examples: Sequence[TokenExample]) -> dict[str, Any]:
        pieces = (piece for example in progress("Scoring", "rows", examples) for piece in self.scored(example))
        tokens = sum(example.weight for example in examples)
        loss = -sum(float(log_p.gather(1, labels[:, None]).double().sum()) for log_p, labels in pieces) / tokens
        return {"perplexity": math.exp(loss) if loss < 700 else math.inf, "loss": loss, "tokens": tokens}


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
        rows, model = read_rows(data, ("audio", "text")), self.model

        def examples(row: Mapping[str, Any], place: str) -> Iterator[SpeechExample]:
            audio, text, punctuation = row.get("audio"), row.get("text"), boolean(row.get("punctuation", True))
            require(audio is not None and isinstance(text, str), "a row needs audio and text")
            require(punctuation is not None, f"punctuation must be true or false, not {row.get('punctuation')!r}")
            audio = rows.folder / os.path.expanduser(audio) if isinstance(audio, str | os.PathLike) else audio
            language = model.language_code(row.get("language", "en"))
            lengths, checksums = zip(
                *((len(part), zlib.crc32(part.tobytes())) for _, part in chunks(audio)), strict=True
            )
            prompt = model.prompt_ids(language, punctuation)
            reply = [*model.tokenizer.encode(row["text"].strip(), False), model.end_ids[0]]
            if purpose != "evaluate":
                room = model.config.max_position_embeddings - len(prompt)
                require(len(lengths) == 1, "the clip is over 35 s; cut it, with its text, into shorter ones")
                require(len(reply) <= room, f"the text has {len(reply)} tokens, and the decoder has room for {room}")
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
