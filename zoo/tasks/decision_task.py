"""Training and measuring a decision model."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from refzoo.arguments import require_number
from refzoo.batching import groups, pad_right
from refzoo.data.fields import HEAVIEST, Fields
from refzoo.data.rows import Data, Rows, what_it_has
from refzoo.decision.answering import WINDOW, DecisionModel
from refzoo.decision.branches import option_logits
from refzoo.decision.questions import Row, parse_question
from refzoo.loaders.containers.json_files import parse_json
from refzoo.loaders.progress import progress
from refzoo.loaders.wrappers import unwrapped
from refzoo.models.decision2 import Decision2
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import RefzooError, blame, require

from .base_task import Batch, Purpose, as_prompts, importances, padded_ids
from .choice_task import Asked, ChoiceExample, ChoiceTask, Judged, with_fitting_classes
from .decision_rows import GivenQuestion, Labelled, choices_in, is_plain, parse_row, table_question
from .labels import label_names
from .losses import decision_loss
from .trained_rows import fingerprint

ORDERS_KEPT = 8  # of a question's options, where only the head is trained. The backbone runs once for each.


@dataclass(frozen=True)
class DecisionExample(ChoiceExample):
    labelled: Labelled
    tokens: Row
    states: Tensor | None = None  # [options + 1, D]: hidden states, the query's last, for training only the head
    orders: Sequence["DecisionExample"] = ()  # the same with shuffled options, each with its `states`

    @property
    def size(self) -> int:
        return len(self.tokens.ids if self.states is None else self.states)

    @property
    def _content(self) -> object:
        return self.tokens, self.labelled.target, self.labelled.teacher


class DecisionTask(ChoiceTask[DecisionModel, DecisionExample]):
    """`question` is for rows of text and label. `brier` and `kl` weigh the loss's terms."""

    options = ("question", "brier", "kl")
    unit = "questions"

    def __init__(
        self, model: DecisionModel, question: GivenQuestion | None = None, brier: float = 0.5, kl: float = 1.0
    ) -> None:
        super().__init__(model)
        self.question = question
        self.brier = require_number("brier", brier, allow_zero=True, most=HEAVIEST)
        self.kl = require_number("kl", kl, allow_zero=True, most=HEAVIEST)
        self._table_question: dict[str, Any] | None = None

    @property
    def head(self) -> nn.Module:
        return unwrapped(self.model.module).head

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        rows = super().rows(data, purpose).listed()
        trained = self.model.metadata.get("trained_question")
        if trained and rows.classes and self.question in (None, parse_json(trained)["instructions"]):
            known = choices_in(parse_question(parse_json(trained)))
            if known.are_numbered:
                rows = with_fitting_classes(rows, known)
        if not self._table_question:
            plain = [row for _, row in rows.records if isinstance(row, Mapping) and is_plain(row) and "text" in row]
            with blame(rows.name):
                names = label_names(row["label"] for row in plain if row.get("label") is not None)
            if plain:
                self._table_question = table_question(self.question, names, trained, purpose == "train", rows.classes)
        if self._table_question:
            rows = with_fitting_classes(rows, choices_in(parse_question(self._table_question)))
        elif self.question and any("questions" in row for _, row in rows.records if isinstance(row, Mapping)):
            raise RefzooError(f"{rows.name}: the rows have their own questions; leave out question (--question)")
        return rows

    def examples(self, row: Fields, place: str, purpose: Purpose) -> Iterator[DecisionExample]:
        for labelled in parse_row(row, self._table_question, self.model.config.max_options):
            named = f"question {labelled.id!r}"
            missing = f"there is no label for {named}" if labelled.id else f"there is no label; {what_it_has(row)}"
            require(any(labelled.target) or not self.needs_labels(purpose), missing)
            require(not (self.teacher and labelled.teacher), "with a teacher, leave out teacher_probs")
            yield self._example(f"{place}, {named}" if labelled.id else place, labelled)

    def _example(self, place: str, labelled: Labelled, importance: float = 1.0) -> DecisionExample:
        tokens = labelled.question.checked_row(labelled.state, self.model.tokenizer, self.model.config)
        return DecisionExample(
            place, choices_in(labelled.question), labelled.target, labelled, tokens, importance=importance
        )

    def shuffled(self, example: DecisionExample, shuffler: random.Random) -> DecisionExample:
        """A request can list a choice's or a yes-or-no question's options in any order, but not a score's levels."""
        question = example.labelled.question
        if example.orders:
            return shuffler.choice(example.orders)
        if question.type == "score":
            return example
        count = len(question.options)
        return self._reordered(example, shuffler.sample(range(count), count))

    def _reordered(self, example: DecisionExample, order: Sequence[int]) -> DecisionExample:
        return self._example(example.place, example.labelled.reordered(order), example.importance)

    def batch(self, examples: Sequence[DecisionExample]) -> Batch:
        device = self.model.device
        teachers = [example.labelled.teacher or [0.0] * len(example.target) for example in examples]
        batch = {
            "option_rows": pad_right([example.tokens.option_rows for example in examples], -1, device),
            "targets": pad_right([example.target for example in examples], 0.0, device),
            "teacher": pad_right(teachers, 0.0, device),
            **importances(examples, device),
        }
        kept = [example.states.to(device) for example in examples if example.states is not None]
        if kept:
            batch["candidates"] = pad_sequence([states[:-1] for states in kept], batch_first=True)
            batch["queries"] = torch.stack([states[-1] for states in kept])
        else:
            batch |= padded_ids([example.tokens.ids for example in examples], device)
            batch["query_rows"] = torch.tensor([example.tokens.query_row for example in examples], device=device)
        return batch

    def answer_logits(self, module: nn.Module, batch: Batch) -> Tensor:
        if "ids" in batch:
            with as_prompts(batch):
                return cast(Tensor, module(batch["ids"], batch["option_rows"], batch["query_rows"]))
        head = cast(Decision2, unwrapped(module)).head
        logits = run_where_it_lies(head, batch["candidates"], batch["queries"])
        return logits.masked_fill(batch["option_rows"] < 0, -torch.inf)

    def learn_from(self, teacher: Self) -> None:
        """A new head is asked the teacher's question."""
        if question := teacher.model.metadata.get("trained_question"):
            self.model.metadata.setdefault("trained_question", question)
        super().learn_from(teacher)

    def taught(self, examples: Sequence[DecisionExample]) -> list[DecisionExample]:
        assert self.teacher
        asked = [self.teacher._example(example.place, example.labelled) for example in examples]
        targets = [log_p.exp().tolist() for log_p in self.teacher._log_probabilities(asked)]
        return [
            replace(example, target=target, labelled=example.labelled._replace(target=target))
            for example, target in zip(examples, targets, strict=True)
        ]

    def label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return decision_loss(logits, batch["targets"], batch["teacher"], self.brier, self.kl, batch.get("weights"))

    def with_states(
        self, examples: Sequence[DecisionExample], shuffler: random.Random | None = None
    ) -> list[DecisionExample]:
        if shuffler is None:
            return super().with_states(examples)
        variants = []
        for example in examples:
            drawn = [self.shuffled(example, shuffler) for _ in range(ORDERS_KEPT)]
            variants.append(list({tuple(each.choices.keys): each for each in drawn}.values()))
        run = iter(super().with_states(list(chain.from_iterable(variants))))
        kept = [[next(run) for _ in listed] for listed in variants]
        return [replace(orders[0], orders=orders) for orders in kept]

    def states_added(self, examples: Sequence[DecisionExample]) -> Iterator[DecisionExample]:
        backbone = unwrapped(self.model.module).model
        batch = self.batch(examples)
        with as_prompts(batch):
            outputs = backbone(batch["ids"])
        for example, hidden in zip(examples, outputs, strict=True):
            yield replace(example, states=hidden[[*example.tokens.option_rows, example.tokens.query_row]].cpu())

    def logits(self, examples: Sequence[DecisionExample]) -> list[Tensor]:
        """With the score bias, and before any temperature. Neighbours with one state share its tokens."""
        found = []
        bar = progress("Deciding", "questions", examples)
        for window in groups(bar, lambda window: len(window) <= WINDOW):
            requests = groups(window, lambda request: request[0].labelled.state == request[-1].labelled.state)
            rows = [[example.tokens for example in request] for request in requests]
            results = chain.from_iterable(option_logits(self.model.module, rows))
            for example, logits in zip(window, results, strict=True):
                require(logits.isfinite().all(), f"{example.place}: the model's logits are not finite")
                found.append(example.labelled.question.biased(logits, self.model.config))
        return found

    def _log_probabilities(self, examples: Sequence[DecisionExample]) -> list[Tensor]:
        found = []
        for example, logits in zip(examples, self.logits(examples), strict=True):
            temperature = example.labelled.question.temperature(self.model.config)
            found.append((logits / temperature).log_softmax(-1))
        return found

    def probabilities(self, example: DecisionExample) -> Tensor:
        (log_p,) = self._log_probabilities([example])
        return log_p.exp()[None]

    def judge(self, examples: Sequence[DecisionExample]) -> list[Judged]:
        flipped = [self._reordered(example, range(len(example.tokens.option_rows))[::-1]) for example in examples]
        in_reverse = self._log_probabilities(flipped)
        in_order = self._log_probabilities(examples)
        judged = []
        for example, log_p, reversed_log_p in zip(examples, in_order, in_reverse, strict=True):
            question = example.labelled.question
            asked = Asked(example.labelled.id or question.instructions, question.type, question.instructions)
            keys = list(question.options)
            judged.append(Judged(keys, example.target, log_p, reversed_log_p.flip(0), example.place, asked))
        return judged

    def asked(self) -> dict[str, object]:
        return {"question": self._table_question} if self._table_question else {}

    def fingerprints(self, example: DecisionExample) -> Sequence[str]:
        """A plain row is recorded by its text alone, since its question is only an option of the run."""
        state = example.labelled.state
        asked = example.labelled.question
        state_alone = fingerprint(state)
        with_question = fingerprint(state, asked.type, asked.instructions, asked.options)
        return [state_alone, with_question] if example.labelled.is_plain else [with_question, state_alone]
