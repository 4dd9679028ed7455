"""Training, calibrating and measuring a decision model."""

import json
import os
import random
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from refzoo.loaders.containers.json_files import parse_json
from refzoo.loaders.plain_numbers import plain_tree
from refzoo.loaders.progress import progress
from refzoo.loaders.wrappers import unwrapped
from refzoo.models.decision2 import QUESTION_TYPES, Decision2
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import RefzooError, require

from ..arguments import require_number
from ..batching import groups, pad_right
from ..decision.answering import WINDOW, DecisionModel
from ..decision.branches import BATCH_TOKENS, option_logits
from ..decision.questions import Row, parse_question
from ..model import AnyModel
from ..text.language import LanguageModel
from .base_task import Batch, Example, Purpose, Start, importances, padded_ids
from .choice_task import ChoiceTask, check_split, with_fitting_classes
from .data_files import LISTED, Data, Rows, what_it_has
from .decision_rows import GivenQuestion, Labelled, choices_in, has_null_option, is_plain, parse_row, table_question
from .fields import HEAVIEST, Columns, Fields
from .labels import Choices
from .losses import decision_loss
from .metrics import Judged, decision_metrics, details
from .new_heads import with_decision_head
from .temperatures import Scored, fitted_temperature, log_loss
from .trained_rows import trained_rows, trained_rows_note

ORDERS_KEPT = 8  # of a choice's options, where only the head is trained. The backbone runs once for each.


@dataclass(frozen=True)
class DecisionExample(Example):
    labelled: Labelled
    row: Row
    states: Tensor | None = None  # [options + 1, D]: the backbone's rows, the query last, once it is frozen
    orders: Sequence["DecisionExample"] = ()  # the same with shuffled options, each with its `states`

    @property
    def size(self) -> int:
        return len(self.row.ids if self.states is None else self.states)

    @property
    def _content(self) -> object:
        return self.row, self.labelled.target, self.labelled.teacher


class DecisionTask(ChoiceTask[DecisionModel, DecisionExample]):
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
        self.brier = require_number("brier", brier, allow_zero=True, most=HEAVIEST)
        self.kl = require_number("kl", kl, allow_zero=True, most=HEAVIEST)
        self._table_question: dict[str, Any] | None = None

    @classmethod
    def starting_point(cls, model: AnyModel, data: Data, columns: Columns | None = None) -> Start:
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

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        rows = super().rows(data, purpose).listed()
        trained = self.model.metadata.get("trained_question")
        if trained and rows.classes and self.question in (None, parse_json(trained)["instructions"]):
            rows = with_fitting_classes(rows, choices_in(parse_question(parse_json(trained))))
        if not self._table_question:
            self._table_question = self._question_for(rows, purpose)
        if self._table_question:
            rows = with_fitting_classes(rows, choices_in(parse_question(self._table_question)))
        elif self.question and any("questions" in row for _, row in rows.records if isinstance(row, Mapping)):
            warnings.warn(f"{rows.name}: the rows have their own questions, so question is not used", stacklevel=2)
        if rows.is_typed and any(has_null_option(row) for _, row in rows.records):
            cause = "Arrow and Parquet give each question the options of all rows, with null for a description"
            advice = "if the rows are to differ in their options, use JSON Lines"
            warnings.warn(f"{rows.name}: {cause}, and here some are null; {advice}", stacklevel=2)
        return rows

    def _question_for(self, rows: Rows, purpose: Purpose) -> dict[str, Any] | None:
        """The question for the rows of text and label, if there are any."""
        plain = [row for _, row in rows.records if is_plain(row) and "text" in row]
        if not plain:
            return None
        labels = [row["label"] for row in plain if row.get("label") is not None]
        trained = self.model.metadata.get("trained_question")
        return table_question(self.question, labels, trained, purpose == "train", rows.classes)

    def examples(self, row: Fields, place: str, purpose: Purpose) -> Iterator[DecisionExample]:
        check_split(row, purpose)
        for labelled in parse_row(row, self._table_question, self.model.config.max_options):
            named = f"question {labelled.id!r}"
            if purpose != "run":
                missing = f"there is no label; {what_it_has(row)}"
                require(labelled.target, f"there is no label for {named}" if labelled.id else missing)
            yield DecisionExample(f"{place}, {named}" if labelled.id else place, labelled, self._row(labelled))

    def _row(self, labelled: Labelled) -> Row:
        return labelled.question.checked_row(labelled.state, self.model.tokenizer, self.model.config)

    def choices_of(self, example: DecisionExample) -> Choices:
        return choices_in(example.labelled.question)

    def target_of(self, example: DecisionExample) -> list[float]:
        return example.labelled.target or []

    def check_shuffling(self, examples: Sequence[DecisionExample]) -> None:
        if not any(example.labelled.question.type == "choice" for example in examples):
            warnings.warn("shuffle_options changes nothing, since no question is a choice", stacklevel=3)

    def shuffled(self, example: DecisionExample, shuffler: random.Random) -> DecisionExample:
        """Only a choice is shuffled. A score's levels and a no and a yes have the order that users will ask in."""
        question = example.labelled.question
        if example.orders:
            return shuffler.choice(example.orders)
        if question.type != "choice":
            return example
        count = len(question.options)
        return self._reordered(example, shuffler.sample(range(count), count))

    def _reordered(self, example: DecisionExample, order: Sequence[int]) -> DecisionExample:
        labelled = example.labelled.reordered(order)
        return replace(example, labelled=labelled, row=self._row(labelled))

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
            **importances(examples, device),
        }
        kept = [example.states.to(device) for example in examples if example.states is not None]
        if kept:
            batch["candidates"] = pad_sequence([states[:-1] for states in kept], batch_first=True)
            batch["queries"] = torch.stack([states[-1] for states in kept])
        else:
            batch |= padded_ids([example.row.ids for example in examples], device)
            batch["query_rows"] = torch.tensor([example.row.query_row for example in examples], device=device)
        return batch

    def answer_logits(self, module: nn.Module, batch: Batch) -> Tensor:
        if "ids" in batch:
            return cast(Tensor, module(batch["ids"], batch["option_rows"], batch["query_rows"]))
        head = cast(Decision2, unwrapped(module)).head
        logits = run_where_it_lies(head, batch["candidates"], batch["queries"])
        return logits.masked_fill(batch["option_rows"] < 0, -torch.inf)

    def own_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        logits = self.answer_logits(module, batch)
        return decision_loss(logits, batch["targets"], batch["teacher"], self.brier, self.kl, batch.get("weights"))

    def with_states(
        self, examples: Sequence[DecisionExample], shuffler: random.Random | None = None
    ) -> list[DecisionExample]:
        if shuffler is None:
            return self._with_states(examples)
        variants = [self._some_orders(example, shuffler) for example in examples]
        run = iter(self._with_states(list(chain.from_iterable(variants))))
        kept = [[next(run) for _ in listed] for listed in variants]
        return [replace(orders[0], orders=orders) for orders in kept]

    def _some_orders(self, example: DecisionExample, shuffler: random.Random) -> list[DecisionExample]:
        drawn = [self.shuffled(example, shuffler) for _ in range(ORDERS_KEPT)]
        return list({tuple(each.labelled.question.options): each for each in drawn}.values())

    @torch.no_grad()
    def _with_states(self, examples: Sequence[DecisionExample]) -> list[DecisionExample]:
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

    def judge(self, examples: Sequence[DecisionExample]) -> list[Judged]:
        turned = [self._reordered(example, range(len(example.row.option_rows))[::-1]) for example in examples]
        in_reverse = self._log_probabilities(turned)
        in_order = self._log_probabilities(examples)
        judged = []
        for example, log_p, reversed_log_p in zip(examples, in_order, in_reverse, strict=True):
            question = example.labelled.question
            target = torch.tensor(example.labelled.target, dtype=torch.float64)
            keys = list(question.options)
            judged.append(Judged(keys, target, log_p, reversed_log_p.flip(0), example.place, question.type))
        return judged

    def summarise(self, judged: Sequence[Judged]) -> Mapping[str, object]:
        by_type = {kind: [question for question in judged if question.type == kind] for kind in QUESTION_TYPES}
        of_each_type = {kind: decision_metrics(group) for kind, group in by_type.items() if group}
        return {**decision_metrics(judged), "by_type": of_each_type, **details(judged)}

    def held_out(self, data: Data) -> list[DecisionExample]:
        examples = self.read(data, "evaluate")
        seen = [example.place for example in self.trained_on(examples)]
        if seen:
            name = data if isinstance(data, str | os.PathLike) else "the calibration data"
            cause = f"{len(seen)} of its questions are also training rows ({'; '.join(seen[:LISTED])})"
            raise RefzooError(f"{name}: {cause}; calibrate on held-out rows")
        return examples

    def fit_temperatures(self, examples: Sequence[DecisionExample]) -> Mapping[str, object]:
        """Sets them on the model too. A type with no rows keeps the one it had."""
        by_type: dict[str, list[Scored]] = defaultdict(list)
        for example, logits in zip(examples, self.logits(examples), strict=True):
            target = logits.new_tensor(example.labelled.target)
            by_type[example.labelled.question.type].append(Scored(logits, target))
        fitted = {kind: fitted_temperature(kind, questions) for kind, questions in by_type.items()}
        config = self.model.config
        unwrapped(self.model.module).config = replace(config, temperatures=config.temperatures | fitted)

        def mean_loss(temperatures: Mapping[str, float]) -> float:
            return fmean(log_loss(each, temperatures.get(kind, 1.0)) for kind in by_type for each in by_type[kind])

        return {
            "temperatures": fitted,
            "log_loss_before": mean_loss(config.temperatures),
            "log_loss_after": mean_loss(fitted),
        }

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
