"""Training, calibrating and measuring a decision model."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from refzoo.loaders.plain_numbers import plain_tree
from refzoo.loaders.progress import progress
from refzoo.loaders.wrappers import unwrapped
from refzoo.models.decision2 import QUESTION_TYPES, Decision2
from refzoo.ops.errors import RefzooError, require

from ..arguments import require_number
from ..batching import groups, pad_right
from ..decision.answering import WINDOW, DecisionModel
from ..decision.branches import BATCH_TOKENS, option_logits
from ..decision.questions import Row
from ..model import AnyModel
from ..text.language import LanguageModel
from .base_task import Batch, Purpose, Start, Task, padded_ids
from .data_files import LISTED, Data, Rows, read_rows, require_training_split
from .decision_rows import GivenQuestion, Labelled, is_plain, parse_row, table_question
from .losses import decision_loss
from .metrics import Judged, decision_metrics
from .new_heads import with_decision_head
from .temperatures import Scored, is_at_bound, least_log_loss
from .trained_rows import trained_rows, trained_rows_note

HEAVIEST_TERM = 1e6


@dataclass(frozen=True)
class DecisionExample:
    place: str
    labelled: Labelled
    row: Row
    states: Tensor | None = None  # [options + 1, D]: the backbone's rows, the query last, once it is frozen

    @property
    def weight(self) -> int:
        return 1

    @property
    def size(self) -> int:
        return len(self.row.ids if self.states is None else self.states)

    @property
    def identity(self) -> object:
        return self.row, self.labelled.target, self.labelled.teacher


class DecisionTask(Task[DecisionModel, DecisionExample]):
    """`question` is for rows of text and label. `brier` and `kl` weigh the loss's terms."""

    aliases = ("decisions",)
    options = ("question", "brier", "kl")
    converts = (LanguageModel.task,)
    unit = "questions"

    def __init__(
        self, model: DecisionModel, question: GivenQuestion | None = None, brier: float = 0.5, kl: float = 1.0
    ) -> None:
        super().__init__(model)
        self.question = question
        self.brier = require_number("brier", brier, allow_zero=True, most=HEAVIEST_TERM)
        self.kl = require_number("kl", kl, allow_zero=True, most=HEAVIEST_TERM)
        self._table_question: dict[str, Any] | None = None

    @classmethod
    def starting_point(cls, model: AnyModel, data: Data) -> Start:
        if isinstance(model, LanguageModel):
            return Start(with_decision_head(model), data)
        assert isinstance(model, DecisionModel)
        if model.config.score_bias or model.config.temperatures:
            dropped = "the score bias and temperatures were fitted to the old weights, and are dropped"
            warnings.warn(dropped, stacklevel=3)
            model.module.config = replace(model.config, score_bias={}, temperatures={})
        return Start(model, data)

    @property
    def head(self) -> nn.Module:
        return unwrapped(self.model.module).head

    def read(self, data: Data, purpose: Purpose = "train") -> list[DecisionExample]:
        rows = read_rows(data, ("text",) if purpose == "run" else ("text", "label"))
        if not self._table_question:
            self._table_question = self._question_for(rows, purpose)
        return rows.parse(partial(self._examples, purpose=purpose))

    def _question_for(self, rows: Rows, purpose: Purpose) -> dict[str, Any] | None:
        """The question for the rows of text and label, if there are any."""
        plain = [row for _, row in rows.records if is_plain(row) and "text" in row]
        if not plain:
            return None
        labels = [row["label"] for row in plain if row.get("label") is not None]
        trained = self.model.metadata.get("trained_question")
        return table_question(self.question, labels, trained, training=purpose == "train")

    def _examples(self, row: Mapping[str, Any], place: str, purpose: Purpose) -> Iterator[DecisionExample]:
        if purpose == "train":
            require_training_split(row)
        for labelled in parse_row(row, self._table_question, self.model.config.max_options):
            named = f"question {labelled.id!r}"
            if purpose != "run":
                require(labelled.target, f"there is no label for {named}" if labelled.id else "there is no label")
            yield DecisionExample(f"{place}, {named}" if labelled.id else place, labelled, self._row(labelled))

    def _row(self, labelled: Labelled) -> Row:
        return labelled.question.checked_row(labelled.state, self.model.tokenizer, self.model.config)

    def batch(self, examples: Sequence[DecisionExample]) -> Batch:
        device = self.model.device
        targets = []
        teachers = []
        for example in examples:
            zeros = [0.0] * len(example.labelled.question.options)
            targets.append(example.labelled.target or zeros)
            teachers.append(example.labelled.teacher or zeros)
        batch = {
            "option_rows": pad_right([example.row.option_rows for example in examples], -1, device),
            "targets": pad_right(targets, 0.0, device),
            "teacher": pad_right(teachers, 0.0, device),
        }
        kept = [example.states.to(device) for example in examples if example.states is not None]
        if kept:
            batch["candidates"] = pad_sequence([states[:-1] for states in kept], batch_first=True)
            batch["queries"] = torch.stack([states[-1] for states in kept])
        else:
            batch |= padded_ids([example.row.ids for example in examples], device)
            batch["query_rows"] = torch.tensor([example.row.query_row for example in examples], device=device)
        return batch

    def own_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        if "ids" in batch:
            logits = module(batch["ids"], batch["option_rows"], batch["query_rows"])
        else:
            head = cast(Decision2, unwrapped(module)).head
            logits = head(batch["candidates"], batch["queries"])
            logits = logits.masked_fill(batch["option_rows"] < 0, -torch.inf)
        return decision_loss(logits, batch["targets"], batch["teacher"], self.brier, self.kl)

    @torch.no_grad()
    def with_states(self, examples: Sequence[DecisionExample]) -> list[DecisionExample]:
        """Runs the backbone once, and keeps the rows that the head reads."""
        backbone = unwrapped(self.model.module).model
        shortest_first = sorted(range(len(examples)), key=lambda index: examples[index].size)
        bar = progress("Running the backbone", "rows", shortest_first)
        kept = list(examples)
        for part in groups(bar, lambda part: len(part) * examples[part[-1]].size <= BATCH_TOKENS):
            batch = self.batch([examples[index] for index in part])
            for index, hidden in zip(part, backbone(batch["ids"]), strict=True):
                row = examples[index].row
                states = hidden[[*row.option_rows, row.query_row]]
                kept[index] = replace(examples[index], states=states.cpu())
        return kept

    def logits(self, examples: Sequence[DecisionExample]) -> list[Tensor]:
        """With the score bias, and before any temperature. Neighbours with one state share its tokens."""
        found = []
        bar = progress("Deciding", "questions", examples)
        for window in groups(bar, lambda window: len(window) <= WINDOW):
            requests = groups(window, lambda request: request[0].labelled.state == request[-1].labelled.state)
            rows = [[example.row for example in request] for request in requests]
            results = chain.from_iterable(option_logits(self.model.module, rows))
            for example, logits in zip(window, results, strict=True):
                require(logits.isfinite().all(), f"{example.place}: the model's logits are not finite")
                found.append(example.labelled.question.biased(logits, self.model.config))
        return found

    def _log_probabilities(self, examples: Sequence[DecisionExample]) -> list[Tensor]:
        found = []
        for example, logits in zip(examples, self.logits(examples), strict=True):
            temperature = self.model.config.temperatures.get(example.labelled.question.type, 1.0)
            found.append((logits / temperature).log_softmax(-1))
        return found

    def probabilities(self, example: DecisionExample) -> Tensor:
        (log_p,) = self._log_probabilities([example])
        return log_p.exp()[None]

    def measure(self, examples: Sequence[DecisionExample]) -> Mapping[str, object]:
        in_reverse = self._log_probabilities([self._with_reversed_options(example) for example in examples])
        in_order = self._log_probabilities(examples)
        by_type: dict[str, list[Judged]] = {kind: [] for kind in QUESTION_TYPES}
        for example, log_p, reversed_log_p in zip(examples, in_order, in_reverse, strict=True):
            question = example.labelled.question
            target = torch.tensor(example.labelled.target, dtype=torch.float64)
            by_type[question.type].append(Judged(list(question.options), target, log_p, reversed_log_p.flip(0)))
        overall = decision_metrics(list(chain.from_iterable(by_type.values())))
        of_each_type = {kind: decision_metrics(group) for kind, group in by_type.items() if group}
        return {**overall, "by_type": of_each_type}

    def _with_reversed_options(self, example: DecisionExample) -> DecisionExample:
        question = example.labelled.question
        options = dict(reversed(question.options.items()))
        labelled = example.labelled._replace(question=replace(question, options=options))
        return replace(example, labelled=labelled, row=self._row(labelled))

    def change(self, example: DecisionExample, index: int, before: int, after: int) -> dict[str, str]:
        keys = list(example.labelled.question.options)
        return {"place": example.place, "before": keys[before], "after": keys[after]}

    def held_out(self, data: Data) -> list[DecisionExample]:
        examples = self.read(data, "evaluate")
        seen = [example.place for example in self.trained_on(examples)]
        if seen:
            name = data if isinstance(data, str | os.PathLike) else "the calibration data"
            cause = f"{len(seen)} of its questions are also training rows ({'; '.join(seen[:LISTED])})"
            raise RefzooError(f"{name}: {cause}; calibrate on held-out rows")
        return examples

    def fit_temperatures(self, examples: Sequence[DecisionExample]) -> dict[str, float]:
        """Sets them on the model too. A type with no rows keeps the one it had."""
        by_type: dict[str, list[Scored]] = defaultdict(list)
        for example, logits in zip(examples, self.logits(examples), strict=True):
            target = logits.new_tensor(example.labelled.target)
            by_type[example.labelled.question.type].append(Scored(logits, target))
        fitted = {kind: least_log_loss(questions) for kind, questions in by_type.items()}
        for kind, temperature in fitted.items():
            if is_at_bound(temperature):
                cause = "the rows are too few, or the model gets all of them right or is no better than chance"
                warnings.warn(f"the {kind} temperature ends at its bound, {temperature:.2g}: {cause}", stacklevel=3)
        config = self.model.config
        unwrapped(self.model.module).config = replace(config, temperatures=config.temperatures | fitted)
        return fitted

    def asked(self) -> dict[str, object]:
        return {"question": self._table_question} if self._table_question else {}

    def trained_on(self, examples: Sequence[DecisionExample]) -> list[DecisionExample]:
        trained = trained_rows(self.model)
        return [example for example in examples if trained.intersection(example.labelled.fingerprints)]

    def notes(self, examples: Sequence[DecisionExample]) -> dict[str, object]:
        notes = trained_rows_note(self.model, (example.labelled.fingerprint for example in examples))
        if self._table_question:
            notes["trained_question"] = json.dumps(plain_tree(self._table_question))
        return notes
