"""A request to /v1/completions, and its reply as the tensors that any other port would write."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from refzoo.goldens.candidates.logits import UNKNOWN, UNLISTED
from refzoo.goldens.candidates.replies import Token, parse_reply
from refzoo.goldens.record.inputs import STEPS
from refzoo.loaders.containers.json_files import parse_json
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.ops.errors import RefzooError, require

TOP = 20  # vLLM gives no more by default.
FEWEST = 5  # OpenAI's own limit
BAN = -100
UNDERFLOW = -80  # Below this, a probability in float32 has lost its digits. As far above 0, a figure is damaged.
TIE = 1e-4


class Completions:
    """The server may generate only plain ASCII tokens.

    An end token would cut a reply short, llama-server leaves part of a character out of its list, and SGLang names
    tokens only by their texts, which such parts share.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        special = tokenizer.special_tokens()
        texts = tokenizer.backend.decode_batch([[token] for token in range(len(tokenizer))])
        self.banned = {token for token, text in enumerate(texts) if token in special or not text.isascii()}
        self.by_text = {text: token for token, text in enumerate(texts) if token not in self.banned}

    def body(self, prompt: list[int], steps: int) -> bytes:
        request = {
            "prompt": prompt,
            "max_tokens": steps + 1,
            "temperature": 0,
            "logprobs": TOP,
            "logit_bias": {str(token): BAN for token in sorted(self.banned)},
            "ignore_eos": True,
            "return_tokens_as_token_ids": True,
        }
        return json.dumps(request).encode()

    def save(self, content: bytes, prompt: list[int], steps: int, output: Path, prefix: str) -> list[int]:
        """Writes the reply's log-probabilities, and returns the tokens that the server fed into its steps."""
        reply = parse_reply(parse_json(content))
        ran = reply.prompt_length or len(prompt)
        require(ran == len(prompt), f"it ran a prompt of {ran} tokens, and was sent {len(prompt)}")
        require(reply.choices, "it has no log-probabilities")
        require(len(reply.choices) == steps + 1, f"it has {len(reply.choices)} of the {steps + 1} tokens asked for")
        tokens = []
        for index, choice in enumerate(reply.choices):
            named = dict(choice.log_probabilities)
            listed = {token: value for name, value in named.items() if (token := self._id(name)) is not None}
            row = self._row(listed, is_whole=len(listed) == len(named))
            np.save(output / f"{prefix}{STEPS.prefix(index)}lm_head.npy", row)
            tokens.append(self._chosen(choice.token, listed))
        return tokens[:-1]

    def _id(self, token: Token) -> int | None:
        if isinstance(token, str):
            return self.by_text.get(token)
        require(0 <= token < self.vocabulary, f"its token {token} is not in the model's vocabulary")
        return token

    def _row(self, listed: Mapping[int, float], is_whole: bool) -> np.ndarray:
        usable = {token: value for token, value in listed.items() if UNDERFLOW < value < -UNDERFLOW}
        require(len(usable) >= FEWEST, f"it has {len(usable)} log-probabilities for a token, and {TOP} were asked for")
        row = np.full(self.vocabulary, UNLISTED if is_whole else UNKNOWN, np.float32)
        row[list(self.banned)] = UNKNOWN  # SGLang applies the ban before it lists the best tokens.
        row[list(usable)] = list(usable.values())
        return row

    def _chosen(self, name: Token, listed: Mapping[int, float]) -> int:
        token = self._id(name)
        if token is None or token not in listed:
            raise RefzooError(f"its token {name!r:.40} has no log-probability, or is one that logit_bias bans")
        is_greedy = all(value <= listed[token] + TIE for other, value in listed.items() if other not in self.banned)
        require(is_greedy, "it did not take its own likeliest token; turn off sampling and penalties")
        return token
