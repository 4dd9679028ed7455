"""Why a decision model answers as it does: its logits' terms, and the tokens of the state that matter."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from refzoo.batching import groups
from refzoo.display.showing import BLUE, ORANGE, Shown, chip, heading, join, note, shade, table
from refzoo.display.terminal import inert_line
from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.models import Decision2
from refzoo.ops.errors import require
from refzoo.watching import hooked, with_gradient

from .branches import option_logits
from .questions import PREFIX, Question, Row

Method = Literal["leave-one-out", "gradient"]
METHODS: dict[Method, str] = {
    "leave-one-out": "how far the log-odds of {option!r} fall when that token alone is left out",
    "gradient": "its embedding, less the prompt's mean one, times the gradient of the log-odds of {option!r}",
}
ROWS_AT_ONCE = 16  # These rows leave out neighbouring tokens, so they share a long prefix.


@dataclass(repr=False)
class Explanation(Shown):
    options: list[str]
    logits: Tensor  # [options], as answered: with the score bias and the temperature, before the softmax
    terms: dict[str, Tensor]  # "bilinear", "mlp" and "bias", each over the temperature, so that they sum to the logits
    temperature: float
    option: str  # the one that the weights are for
    tokens: list[str]  # the state's
    weights: Tensor  # [tokens]; a positive weight supports the option
    method: Method

    @property
    def probabilities(self) -> Tensor:
        return self.logits.softmax(-1)

    def __repr__(self) -> str:
        strongest = f", most for {self.tokens[int(self.weights.argmax())]!r}" if self.tokens else ""
        return inert_line(f"Explanation({self.option!r}{strongest})")

    def _html(self) -> str:
        columns = (self.probabilities, self.logits, *self.terms.values())
        rows = zip(self.options, *(column.tolist() for column in columns), strict=True)
        weights = self.weights.tolist()
        largest = max(map(abs, weights), default=0) or 1
        chips = [
            chip(text, shade(BLUE if weight > 0 else ORANGE, abs(weight) / largest), f"{weight:+.3g}")
            for text, weight in zip(self.tokens, weights, strict=True)
        ]
        method = METHODS[self.method].format(option=self.option)
        legend = f"Blue tokens support it and orange ones oppose it, up to {largest:.3g}. A token's weight is {method}."
        terms = table(rows, ("option", "probability", "logit", *self.terms))
        return join([terms, heading(f"Why {self.option}"), *chips, note(legend)])


@torch.no_grad()
def logit_terms(module: Decision2, question: Question, row: Row) -> dict[str, Tensor]:
    """They sum to the logits as answered."""
    config = module.config
    seen: dict[str, Tensor] = {}
    with hooked(module.head, ("bilinear_term", "mlp_term"), seen.__setitem__):
        logits = _logits(module, row)
    require(logits.isfinite().all(), "the model's logits are not finite; check its weights and its dtype")
    terms = {
        "bilinear": seen["bilinear_term"][0].to("cpu", torch.float64),
        "mlp": seen["mlp_term"][0].to("cpu", torch.float64),
        "bias": question.biased(torch.zeros_like(logits), config),
    }
    # A hook or an edit may have changed the head's sum.
    rest = logits.to("cpu", torch.float64) - terms["bilinear"] - terms["mlp"]
    if rest.abs().max() > 1e-4 * (1 + logits.abs().max().item()):
        terms["other"] = rest
    return {name: values / question.temperature(config) for name, values in terms.items()}


@torch.inference_mode(False)
def explanation(
    module: Decision2, tokenizer: Tokenizer, state: str, question: Question, option: str | None, method: Method
) -> Explanation:
    require(method in METHODS, f"the method must be {' or '.join(map(repr, METHODS))}, not {method!r}")
    options = list(question.options)
    if isinstance(option, int):  # A score's level, or a noul's True or False.
        option = str(option).lower()
    require(option is None or option in options, f"the question has no option {option!r}, but {', '.join(options)}")
    config = module.config
    row = question.checked_row(state, tokenizer, config)
    terms = logit_terms(module, question, row)
    logits = torch.stack(list(terms.values())).sum(0)
    chosen = int(logits.argmax()) if option is None else options.index(option)
    places = _state_places(tokenizer, state, question)

    def log_odds(raw: Tensor) -> Tensor:
        scaled = question.biased(raw, config) / question.temperature(config)
        return scaled[chosen] - torch.cat((scaled[:chosen], scaled[chosen + 1 :])).logsumexp(0)

    if method == "gradient":
        seen: dict[str, Tensor] = {}

        def track(path: str, output: Tensor) -> Tensor:
            return seen.setdefault(path, with_gradient(output))

        with torch.enable_grad(), hooked(module.model, ["embed_tokens"], track):
            target = log_odds(_logits(module, row))
        embeddings = seen["embed_tokens"]
        (gradient,) = torch.autograd.grad(target, embeddings)
        weights = ((embeddings - embeddings.mean(1)).detach() * gradient).sum(-1)[0, places].tolist()
    else:
        whole = log_odds(option_logits(module, [[row]])[0][0])
        parts = groups(progress("Explaining", "tokens", places), lambda part: len(part) <= ROWS_AT_ONCE)
        without = (raw for part in parts for raw in option_logits(module, [[_without(row, at) for at in part]])[0])
        weights = [float(whole - log_odds(raw)) for raw in without]
    tokens = tokenizer.pieces(row.ids[place] for place in places)
    return Explanation(
        options, logits, terms, question.temperature(config), options[chosen], tokens, torch.tensor(weights), method
    )


def _logits(module: Decision2, row: Row) -> Tensor:
    ids = torch.tensor([row.ids], device=next(module.parameters()).device)
    return module(ids, ids.new_tensor([row.option_rows]), ids.new_tensor([row.query_row]))[0]


def _state_places(tokenizer: Tokenizer, state: str, question: Question) -> list[int]:
    """The tokens that hold any of the state. One at its edge may hold some of the prompt too."""
    start = PREFIX.index("{state}")
    offsets = tokenizer.backend.encode(question.pieces(state)[0], add_special_tokens=False).offsets
    return [place for place, (first, end) in enumerate(offsets) if state and first < start + len(state) and end > start]


def _without(row: Row, place: int) -> Row:
    return Row(row.ids[:place] + row.ids[place + 1 :], [index - 1 for index in row.option_rows])
