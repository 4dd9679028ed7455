"""Judges generated tokens, and their log-probabilities, against the golden's logits."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from refzoo.goldens.candidates.replies import Choice, Reply, Token
from refzoo.goldens.record.inputs import STEPS
from refzoo.goldens.record.stored_golden import Golden
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.ops.errors import RefzooError, require

from .verdicts import Line

RULED_OUT = -1000.0  # A server gives this or less for a token that it has no figure for.


class Generated:
    """Judges tokens for as long as the port's tokens are the golden's, since the golden knows no other path."""

    def __init__(
        self, golden: Golden, reply: Reply, limit: Callable[[str], float], tokenizer: Callable[[], Tokenizer]
    ) -> None:
        decoding = golden.about.inputs.decoding
        if decoding is None:
            raise RefzooError(f"{golden.path}: a {golden.about.task} golden has no tokens to compare a reply with")
        self.golden = golden
        self.decoding = decoding
        self.reply = reply
        self.limit = limit
        self.tokenizer = tokenizer
        self.lines: list[Line] = []
        self.cause: str | None = None
        self.ending = ""  # up to where the tokens were judged, if not all were
        self.same_tokens = 0

    def judge(self) -> None:
        choices = self.reply.choices or self._choices_of_text()
        for index, choice in enumerate(choices[: self.decoding.steps + 1]):
            if not self._goes_on(index, choice):
                return
        if len(choices) > len(self.lines):
            self.ending = f"the golden's last step, which leaves out {len(choices) - len(self.lines)} tokens"

    def _goes_on(self, index: int, choice: Choice) -> bool:
        key = self._key(index)
        logits = self._logits(index)
        token = self._id(choice.token, logits)
        expected = self.decoding.token_ids[index]
        margin = self._margin_over(index, token, logits)
        listed = [value for _, value in choice.log_probabilities]
        was_sampled = bool(listed) and listed[0] < max(listed)

        errors = [(margin / 2) ** 2]
        gaps = self._gaps(choice, logits)
        if gaps:
            errors.append(sum(gap**2 for gap in gaps) / len(gaps))
        error = max(errors) / (1.0 if logits is None else float(logits.square().mean()))
        limit = self.limit(key)
        passed = error <= limit
        line = Line(name=key, passed=passed, error=error, limit=limit, shape=[max(len(gaps), 1)])
        line["max_abs"] = max([margin, *map(abs, gaps)])
        line["position"] = len(self.decoding.prompt_ids) - 1 if index == 0 else 0
        line["channel"] = token
        line["from_position"] = None if passed else line["position"]
        self.lines.append(line)

        self.same_tokens += token == expected
        if not passed:
            self.cause = self._describe(index, token, margin if errors[0] == max(errors) else None, line["max_abs"])
            if was_sampled:
                self.cause += " The reply's own log-probabilities prefer another token, so it was sampled or misread."
        elif token != expected:
            place = len(self.decoding.prompt_ids) + index
            self.ending = f"position {place}, where token {token} won a near tie of {margin:.2g}"
        return passed and token == expected

    def _describe(self, index: int, token: int, margin: float | None, largest_gap: float) -> str:
        advice = "Check the prompt's tokens and that sampling and penalties are off; tensors would show the place."
        if margin is None:
            return f"The log-probabilities of token {index} are off by up to {largest_gap:.2g}. {advice}"
        place = len(self.decoding.prompt_ids) + index
        found = f"Position {place} is token {token}, and the golden's is {self.decoding.token_ids[index]}"
        why = f"a margin of {margin:.2g} is no near tie" if math.isfinite(margin) else "it is not the runner-up either"
        return f"{found}; {why}. {advice}"

    def _key(self, index: int) -> str:
        return STEPS.prefix(index) + self.golden.about.run_class.logits_path

    def _logits(self, index: int) -> Tensor | None:
        key = self._key(index)
        return self.golden[key][-1].double() if key in self.golden.stored else None

    def _margin_over(self, index: int, token: int, logits: Tensor | None) -> float:
        """How far the best logit lies above that of `token`. With no logits, only the runner-up's is recorded."""
        if token == self.decoding.token_ids[index]:
            return 0.0
        if logits is not None:
            return float(logits.max() - logits[token])
        return self.decoding.leads[index] if token == self.decoding.runners_up[index] else math.inf

    def _gaps(self, choice: Choice, logits: Tensor | None) -> list[float]:
        listed = dict.fromkeys(choice.log_probabilities)
        pairs = [(token, value) for token, value in listed if value > RULED_OUT or token == choice.token]
        if not pairs:
            return []
        if logits is None:
            raise RefzooError(f"{self.golden.path}: it has no logits to compare log-probabilities with")
        expected = logits.log_softmax(-1)
        # Parts of characters share one text, so a text stands for the token that fits its figure best.
        return [
            min((max(value, RULED_OUT) - expected[self._ids(token, logits)]).tolist(), key=abs)
            for token, value in pairs
        ]

    def _id(self, token: Token, logits: Tensor | None) -> int:
        ids = self._ids(token, logits)
        if logits is None:
            return next(
                (known for known in (*self.decoding.token_ids, *self.decoding.runners_up) if known in ids), ids[0]
            )
        return ids[int(logits[ids].argmax())]

    def _ids(self, token: Token, logits: Tensor | None) -> list[int]:
        if isinstance(token, int):
            size = math.inf if logits is None else len(logits)
            require(0 <= token < size, f"the reply's token {token} is not in the model's vocabulary")
            return [token]
        require(token in self._by_text, f"the reply's token {token!r:.40} is not in the model's vocabulary")
        return self._by_text[token]

    @cached_property
    def _by_text(self) -> dict[str, list[int]]:
        tokenizer = self.tokenizer()
        special = tokenizer.special_tokens()
        ids = defaultdict(list)
        for token in range(len(tokenizer)):
            (text,) = tokenizer.pieces([token])
            decoded = tokenizer.decode([token])  # A server shows a part of a character as U+FFFD, or as nothing.
            spellings = {text, decoded, decoded.replace("\ufffd", ""), tokenizer.backend.id_to_token(token) or text}
            for spelling in (*spellings, *([""] if token in special else [])):
                ids[spelling].append(token)
        return dict(ids)

    def _choices_of_text(self) -> Sequence[Choice]:
        """The golden's tokens for as long as the text has them, and then the likeliest that the rest starts with."""
        text = self.reply.text
        require(text, "the reply has no tokens, no log-probabilities and no text")
        decode = self.tokenizer().decode
        tokens = self.decoding.token_ids
        count = max(count for count in range(len(tokens) + 1) if text.startswith(decode(tokens[:count])))
        choices = [Choice(token, []) for token in tokens[:count]]
        rest = text.removeprefix(decode(tokens[:count]))
        if rest and count < len(tokens):
            starts = [
                token for piece, ids in self._by_text.items() if piece and rest.startswith(piece) for token in ids
            ]
            starts = starts or self._ids("\ufffd", None)
            logits = self._logits(count)
            choices.append(Choice(starts[0 if logits is None else int(logits[torch.tensor(starts)].argmax())], []))
        return choices
