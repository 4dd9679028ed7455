"""The computation that a golden records, for each kind of model. Making a golden and replaying one both run it."""

import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from refzoo.models.parts import blocks_of
from refzoo.ops import Attention
from refzoo.ops.errors import require
from refzoo.ops.log_mel import HOP
from refzoo.ops.placement import QUERIES_AT_ONCE

from ..decision.questions import Question, parse_question
from ..hooks import callable_modules, hooked
from ..speech.audio import clip_name, read_chunk

Visit = Callable[[str, Tensor], Tensor | None]
SAMPLES = "input.samples"
_PREFIX = re.compile(r"(?:(?:step|question)\.\d+\.)?")


def split_key(key: str) -> tuple[str, str]:
    """A golden's key to its pass, such as "step.2." or "", and its module path."""
    prefix = _PREFIX.match(key)[0]  # type: ignore[index]
    return prefix, key.removeprefix(prefix)


class Run:
    """`inputs` is the golden's JSON about them. `prefix` names the pass that is running."""

    def __init__(self, model: Any, inputs: dict[str, Any], samples: Tensor | None = None) -> None:
        self.model, self.inputs, self.samples, self.prefix = model, inputs, samples, ""
        self.root = nn.ModuleDict(dict(model.module.named_children()))
        self.blocks = blocks_of(self.root)

    @torch.no_grad()
    def trace(self, visit: Visit, needed: Collection[str] | None = None) -> None:
        """Calls `visit(key, output)`, without the batch axis, after each module. A result replaces the output.

        With `needed`, a long pass visits attention only where those keys' paths ask for it: the probabilities of a
        watched attention take memory by the square of the length.
        """
        seen = set()

        def hook(path: str, output: object) -> Tensor | None:
            key = self.prefix + path
            twice = f"{path} runs twice in one pass, and a golden has one tensor for each path; use a deep copy of it"
            require(key not in seen, twice)
            seen.add(key)
            new = visit(key, output[0]) if isinstance(output, Tensor) else None
            return None if new is None else new[None]

        modules = callable_modules(self.root)
        paths = set(modules)
        if needed is not None and self.longest_pass() > QUERIES_AT_ONCE:
            attending = {
                part for module in modules.values() if isinstance(module, Attention) for part in module.modules()
            }
            paths -= {path for path in modules if modules[path] in attending} - {split_key(key)[1] for key in needed}
        self.prefix = ""
        with hooked(self.root, paths, hook):
            self.passes()

    def longest_pass(self) -> int:
        return len(self.inputs["prompt_ids"])

    def passes(self) -> None:
        raise NotImplementedError

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor([values], device=self.model.device)

    def decode(self, **bound: Any) -> None:
        """The prompt, then the cached steps. Tokens that `inputs` does not have yet are chosen greedily."""
        ids, chosen, steps = self.inputs["prompt_ids"], self.inputs["token_ids"], self.inputs["steps"]
        cache = self.model.module.new_cache(1, len(ids) + steps)
        for number in range(steps + 1):
            self.prefix = f"step.{number - 1}." if number else ""
            logits = self.model.module(self.tensor(ids), cache=cache, **bound)[0, -1]
            if len(chosen) == number:
                scores, tokens = logits.sort(descending=True, stable=True)
                chosen.append(int(tokens[0]))
                self.inputs["runners_up"].append(int(tokens[1]))
                self.inputs["leads"].append(float(scores[0] - scores[1]))
            ids = [chosen[number]]


def _decoding(prompt_ids: list[int], steps: int, context: int) -> dict[str, Any]:
    require(len(prompt_ids) + steps <= context, f"the prompt and {steps} steps do not fit the context of {context}")
    return {"prompt_ids": prompt_ids, "steps": steps, "token_ids": [], "runners_up": [], "leads": []}


class TextRun(Run):
    argument = "prompt"

    @classmethod
    def start(cls, model: Any, prompt: Any, steps: int, chat: bool = False, **unused: Any) -> Run:
        ids = model.prompt_ids(model.chat_ids(prompt) if chat else prompt)
        text = model.tokenizer.decode(ids) if chat or not isinstance(prompt, str) else prompt
        return cls(model, {"prompt": text} | _decoding(ids, steps, model.config.context))

    def passes(self) -> None:
        self.decode()


class Probabilities(nn.Module):
    """What follows the decision head, as a module, so that it has a place in the golden."""

    def forward(self, logits: Tensor, question: Question, config: Any) -> Tensor:
        return logits.new_tensor([list(question.probabilities(logits[0], config).values())])


class DecisionRun(Run):
    argument = "request"

    def __init__(self, model: Any, inputs: dict[str, Any], samples: Tensor | None = None) -> None:
        super().__init__(model, inputs)
        self.root["probabilities"] = Probabilities()

    @classmethod
    def start(cls, model: Any, request: Any, **unused: Any) -> Run:
        require(isinstance(request, dict), "a request must be an object with state and questions")
        rows = model.rows(request.get("state"), request.get("questions"))
        listed = [{"id": key, **row._asdict(), "query_row": row.query_row} for key, row in rows.items()]
        return cls(model, {"request": request, "questions": listed})

    def longest_pass(self) -> int:
        return max(len(row["ids"]) for row in self.inputs["questions"])

    def passes(self) -> None:
        for number, row in enumerate(self.inputs["questions"]):
            self.prefix = f"question.{number}." if number else ""
            logits = self.model.module(*(self.tensor(row[part]) for part in ("ids", "option_rows", "query_row")))
            question = parse_question(self.inputs["request"]["questions"][row["id"]])
            self.root["probabilities"](logits, question, self.model.config)


class SpeechRun(Run):
    argument = "audio"

    @classmethod
    def start(
        cls, model: Any, audio: Any, steps: int, language: str, punctuation: bool, dither: bool, **unused: Any
    ) -> Run:
        require(model.config.encoder, "a golden needs the whole model; load it without encoder=False")
        inputs = {
            "audio": clip_name(audio),
            "language": model.language_code(language),
            "punctuation": punctuation,
            "dither": dither,
        }
        decoding = _decoding(model.prompt_ids(language, punctuation), steps, model.config.max_position_embeddings)
        return cls(model, inputs | decoding, torch.from_numpy(read_chunk(audio)))

    def passes(self) -> None:
        assert self.samples is not None
        module, dtype = self.model.module, self.model.module.model.decoder.norm.weight.dtype
        samples = self.samples[None].to(self.model.device, torch.promote_types(dtype, torch.float32))
        features = module.front_end(samples, None, self.inputs["dither"])
        # Without the last frame, which is padding, no mask is needed and every value is one that ports agree on.
        states = module.model.decoder.proj(module.model.encoder(features[:, : samples.shape[1] // HOP].to(dtype)))
        self.decode(memory=module.model.decoder.remember(states))


RUNS: dict[str, Any] = {"text": TextRun, "decision": DecisionRun, "speech": SpeechRun}
