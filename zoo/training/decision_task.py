"""Training and measuring a decision model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from refzoo.loaders.progress import progress
from refzoo.models.decision2 import QUESTION_TYPES
from refzoo.ops.errors import require

from ..arguments import require_number
from ..batching import groups, pad_right
from ..decision.answering import WINDOW
from ..decision.branches import BATCH_TOKENS, option_logits
from ..decision.questions import Row
from .data_files import Data, read_rows
from .decision_rows import Labelled, is_plain, parse_row, table_question
from .losses import decision_loss
from .metrics import Judged, decision_metrics
from .task import Batch, Task


@dataclass(frozen=True)
class DecisionExample:
    place: str
    labelled: Labelled
    row: Row
    states: Tensor | None = None  # [options + 1, D]: the backbone's rows, the query last, once it is frozen
    weight = 1

    @property
    def size(self) -> int:
        return len(self.row.ids if self.states is None else self.states)

    @property
    def identity(self) -> object:
        return self.row, self.labelled.target, self.labelled.teacher


class DecisionTask(Task):
    """`question` is for rows of text and label. `brier` and `kl` weigh the loss's terms."""

    def __init__(self, model: Any, question: Any = None, brier: float = 0.5, kl: float = 1.0) -> None:
        super().__init__(model)
        self.question = question
        self.brier = require_number("brier", brier, allow_zero=True, most=1e6)
        self.kl = require_number("kl", kl, allow_zero=True, most=1e6)
        self._table_question: dict[str, Any] | None = None

    def read(self, data: Data, purpose: str = "train") -> list[DecisionExample]:
        rows = read_rows(data, ("text",) if purpose == "run" else ("text", "label"))
        plain = [row for _, row in rows.records if is_plain(row) and "text" in row]
        if plain and not self._table_question:
            labels, trained = (
                [row["label"] for row in plain if row.get("label") is not None],
                self.model.metadata.get("trained_question"),
            )
            self._table_question = table_question(self.question, labels, trained, training=purpose == "train")

        def examples(row: Mapping[str, Any], place: str) -> Iterator[DecisionExample]:
            split = row.get("split", "train")
            require(
                purpose != "train" or str(split).lower() == "train",
                f"its split is {split!r}; train only on 'train' rows",
            )
            for labelled in parse_row(row, self._table_question, self.model.config.max_options):
                which = f", question {labelled.id!r}" * bool(labelled.id)
                require(labelled.target or purpose == "run", f"there is no label{which.replace(',', ' for', 1)}")
                yield DecisionExample(place + which, labelled, self._row(labelled))

        return rows.parse(examples)

    def _row(self, labelled: Labelled) -> Row:
        return labelled.question.checked_row(labelled.state, self.model.tokenizer, self.model.config)

    def batch(self, examples: Sequence[DecisionExample]) -> Batch:
        device, labels = self.model.device, [example.labelled for example in examples]
        batch = {
            "option_rows": pad_right([example.row.option_rows for example in examples], -1, device),
            "targets": pad_right(
                [label.target or [0.0] * len(label.question.options) for label in labels], 0.0, device
            ),
            "teacher": pad_right(
                [label.teacher or [0.0] * len(label.question.options) for label in labels], 0.0, device
            ),
        }
        if kept := [example.states.to(device) for example in examples if example.states is not None]:
            candidates = pad_sequence([states[:-1] for states in kept], batch_first=True)
            return batch | {"candidates": candidates, "queries": torch.stack([states[-1] for states in kept])}
        query_rows = torch.tensor([example.row.query_row for example in examples], device=device)
        return batch | {
            "ids": pad_right([example.row.ids for example in examples], 0, device),
            "query_rows": query_rows,
        }

    def loss(self, module: Any, batch: Batch) -> Tensor:
        if "ids" in batch:
            logits = module(batch["ids"], batch["option_rows"], batch["query_rows"])
        else:
            logits = module.head(batch["candidates"], batch["queries"]).masked_fill(
                batch["option_rows"] < 0, -torch.inf
            )
        return decision_loss(logits, batch["targets"], batch["teacher"], self.brier, self.kl)

    @torch.no_grad()
    def with_states(self, examples: Sequence[DecisionExample]) -> list[DecisionExample]:
        """Runs the backbone once, and keeps the rows that the head reads."""
        order, kept = sorted(range(len(examples)), key=lambda index: examples[index].size), list(examples)
        bar = progress("Running the backbone", "rows", order)
        for part in groups(bar, lambda part: len(part) * examples[part[-1]].size <= BATCH_TOKENS):
            hidden = self.model.module.model(self.batch([examples[index] for index in part])["ids"])
            for index, states in zip(part, hidden, strict=True):
                row = examples[index].row
                kept[index] = replace(examples[index], states=states[[*row.option_rows, row.query_row]].cpu())
        return kept

    def logits(self, examples: Sequence[DecisionExample]) -> list[Tensor]:
        """With the score bias, and before any temperature. Neighbours with one state share its tokens."""
        found = []
        for window in groups(progress("Deciding", "questions", examples), lambda window: len(window) <= WINDOW):
            requests = groups(window, lambda request: request[0].labelled.state == request[-1].labelled.state)
            results = option_logits(self.model.module, [[example.row for example in request] for request in requests])
            for example, logits in zip(window, (logits for request in results for logits in request), strict=True):
                require(logits.isfinite().all(), f"{example.place}: the model's logits are not finite")
                found.append(example.labelled.question.biased(logits, self.model.config))
        return found

    def _distributions(self, examples: Sequence[DecisionExample]) -> list[Tensor]:
        temperatures = [self.model.config.temperatures.get(example.labelled.question.type, 1.0) for example in examples]
        return [(logits / t).log_softmax(-1) for logits, t in zip(self.logits(examples), temperatures, strict=True)]

    def probabilities(self, example: DecisionExample) -> Tensor:
        return self._distributions([example])[0].exp()[None]

    def measure(self, examples: Sequence[DecisionExample]) -> dict[str, Any]:
        def reversed_options(example: DecisionExample) -> DecisionExample:
            question = example.labelled.question
            labelled = example.labelled._replace(
                question=replace(question, options=dict(reversed(question.options.items())))
            )
            return replace(example, labelled=labelled, row=self._row(labelled))

        turned = self._distributions([reversed_options(example) for example in examples])
        by_type: dict[str, list[Judged]] = {kind: [] for kind in QUESTION_TYPES}
        for example, log_p, other in zip(examples, self._distributions(examples), turned, strict=True):
            question, target = example.labelled.question, torch.tensor(example.labelled.target, dtype=torch.float64)
            by_type[question.type].append(Judged(list(question.options), target, log_p, other.flip(0)))
        overall = decision_metrics([judged for group in by_type.values() for judged in group])
        return overall | {"by_type": {kind: decision_metrics(group) for kind, group in by_type.items() if group}}

    def change(self, example: DecisionExample, index: int, before: int, after: int) -> dict[str, Any]:
        keys = list(example.labelled.question.options)
        return {"place": example.place, "before": keys[before], "after": keys[after]}

    def asked(self) -> dict[str, Any]:
        return {"question": self._table_question} if self._table_question else {}

    def trained_on(self, examples: Sequence[DecisionExample]) -> list[DecisionExample]:
        trained = set(self.model.metadata.get("trained_rows", ()))
        return [example for example in examples if trained.intersection(example.labelled.fingerprints)]

    def notes(self, examples: Sequence[DecisionExample]) -> dict[str, Any]:
        rows = {example.labelled.fingerprint for example in examples} | set(self.model.metadata.get("trained_rows", ()))
        question = {"trained_question": json.dumps(self._table_question)} if self._table_question else {}
        return {"trained_rows": sorted(rows)} | question
