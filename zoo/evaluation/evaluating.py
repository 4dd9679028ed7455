"""How good a model is on labelled rows, and how far two files of one model are apart."""

import math
import os
import warnings
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Unpack, cast

import numpy as np
import torch
from torch import Tensor

from refzoo.arguments import require_number
from refzoo.data.fields import Columns
from refzoo.data.rows import Data
from refzoo.devices import parse_device
from refzoo.load_options import LoadOptions
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.device_map import Device
from refzoo.loaders.extras import require_extra
from refzoo.loaders.progress import progress
from refzoo.loading import as_model
from refzoo.model import AnyModel, Model
from refzoo.ops.errors import require
from refzoo.tasks.base_task import AnyTask, Example
from refzoo.tasks.decision_rows import GivenQuestion
from refzoo.tasks.losses import IGNORED
from refzoo.tasks.registry import training_task
from refzoo.tasks.text_task import TextTask
from refzoo.tasks.token_task import TokenExample

from .figures import Figures
from .metrics import figures_of, kl_figures
from .processes import gathered, own_share, require_one_device

ROWS_AT_ONCE = 64  # of probabilities, in float64


def evaluate(
    model: AnyModel | Source,
    data: Data,
    question: GivenQuestion | None = None,
    *,
    columns: Columns | None = None,
    format: str | None = None,
    window: int | None = None,
    language: str | None = None,
    shared: bool = False,
    **load_options: Unpack[LoadOptions],
) -> Figures:
    """`accuracy` and more for decisions and classifiers, `wer` and `cer` for speech, `perplexity` for text.

    With `shared`, the processes of `accelerate launch` share the rows. Each must make this call, and gets the result.
    """
    if shared and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        device = load_options.get("device", model.device if isinstance(model, Model) else "cpu")
        require_one_device(model, device, load_options.get("gpu_layers"))
        require_extra("train", "sharing rows among processes", only=["accelerate"])
        from accelerate import PartialState

        asked = parse_device(cast(Device, device))
        joined = PartialState(cpu=asked.type == "cpu")  # This connects the processes.
        load_options["device"] = asked if asked.type == "cpu" else joined.device
    task = training_task(
        as_model(model, **load_options),
        question=question,
        columns=columns,
        format=format,
        window=window,
        language=language,
    )
    examples = task.read(data, "evaluate")
    warn_of_trained_rows(task, examples, "the model was trained on")
    if shared:  # Each process judges its share, and gets all the verdicts in the examples' order.
        own = own_share(examples)
        shares = gathered(task.judge(own) if own else [])
        verdicts = [shares[index % len(shares)][index // len(shares)] for index in range(len(examples))]
    else:
        verdicts = task.judge(examples)
    return Figures(task=task.model.task, **task.asked(), **figures_of(verdicts))


def warn_of_trained_rows(task: AnyTask, examples: Sequence[Example], start: str) -> None:
    seen = task.trained_on(examples)
    if seen:
        warnings.warn(f"{start} {len(seen)} of these {len(examples)} {task.unit}", stacklevel=3)


def drift(
    model: AnyModel | Source,
    other: AnyModel | Source,
    data: Data,
    question: GivenQuestion | None = None,
    *,
    threshold: float | None = None,
    columns: Columns | None = None,
    format: str | None = None,
    window: int | None = None,
    language: str | None = None,
    other_revision: str | None = None,
    other_base: Source | None = None,
    **load_options: Unpack[LoadOptions],
) -> Figures:
    """How far `other` is from `model`: KL, top-1 agreement, for text the perplexity ratio, and the changed answers.

    KL has its mean, median, 99th percentile and interval, as `llama-perplexity` defines them.
    With a `threshold`, it also lists each probability that reaches it in one of the two only.
    `revision` and `base` apply to `model`, and `other_revision` and `other_base` to `other`.
    """
    if threshold is not None:
        threshold = require_number("threshold", threshold, most=1)
    other_options = load_options | {"revision": other_revision, "base": other_base}
    models = as_model(model, **load_options), as_model(other, **other_options)
    first, second = (
        training_task(each, question=question, columns=columns, format=format, window=window, language=language)
        for each in models
    )
    require(first.model.task == second.model.task, "the two models are of different kinds")
    require(first.asked() == second.asked(), "the two models have different labels, so they are not files of one model")
    rows = first.rows(data, "run").listed()  # A pipe or a generator gives them only once.
    examples = first.read(rows, "run")
    with warnings.catch_warnings(action="ignore"):  # The first reading has already warned.
        other_examples = second.read(rows, "run")
    pairs = zip(examples, other_examples, strict=False)
    is_alike = len(examples) == len(other_examples) and all(one.identity == two.identity for one, two in pairs)
    require(is_alike, "the two models tokenize these rows differently, so they are not files of one model")
    comparison = Comparison(first, threshold)
    for example in progress("Comparing", "rows", examples):
        comparison.add(example, first.probabilities(example), second.probabilities(example))
    return Figures(comparison.figures())


class Comparison:
    """How far two models are apart. An answer is a question's likeliest option, or a scored place's token.

    Each model's probabilities for an example are [answers, choices].
    """

    def __init__(self, task: AnyTask, threshold: float | None = None) -> None:
        self.task = task
        self.threshold = threshold
        self.answers = 0
        self.largest_change = 0.0
        self.changes: list[dict[str, str]] = []
        self.crossings: list[dict[str, object]] = []  # the probabilities that reach the threshold in one model only
        self.kls = array("d")  # one for each answer
        self.extra_loss = 0.0  # on texts: the second model's loss minus the first's

    def add(self, example: Example, first: Tensor, second: Tensor) -> None:
        require(first.shape == second.shape, "the two models have different vocabularies")
        self.answers += len(first)
        self.largest_change = max(self.largest_change, float((first - second).abs().max()))
        name = partial(self.task.answer_name, example)
        answers = zip(first.argmax(-1).tolist(), second.argmax(-1).tolist(), strict=True)
        for index, (before, after) in enumerate(answers):
            if before != after:
                self.changes.append({"place": _place(example, index), "before": name(before), "after": name(after)})
        if self.threshold is not None:
            self._add_crossings(example, first, second, self.threshold)
        least = torch.finfo(second.dtype).tiny
        for p, q in zip(first.split(ROWS_AT_ONCE), second.split(ROWS_AT_ONCE), strict=True):
            terms = torch.xlogy(p.double(), p.double() / q.double().clamp(min=least))
            self.kls.extend(terms.sum(-1).tolist())
        if isinstance(example, TokenExample):
            labels = torch.tensor([label for label in example.labels[1:] if label != IGNORED])[:, None]
            ratios = first.gather(1, labels).double().clamp(min=least) / second.gather(1, labels).clamp(min=least)
            self.extra_loss += float(ratios.log().sum())

    def _add_crossings(self, example: Example, first: Tensor, second: Tensor, threshold: float) -> None:
        for index, choice in ((first >= threshold) != (second >= threshold)).nonzero().tolist():
            if not self.task.is_plain_no(example, choice):
                crossing = {
                    "place": _place(example, index),
                    "answer": self.task.answer_name(example, choice),
                    "before": float(first[index, choice]),
                    "after": float(second[index, choice]),
                }
                self.crossings.append(crossing)

    def changed_answers(self) -> dict[str, object]:
        return {
            "answers": self.answers,
            "largest_probability_change": self.largest_change,
            "changed_answers": len(self.changes),
            "changes": self.changes,
        }

    def figures(self) -> dict[str, object]:
        figures = self.changed_answers()
        figures["top1_agreement"] = 1 - len(self.changes) / self.answers
        figures |= kl_figures(np.frombuffer(self.kls))
        if isinstance(self.task, TextTask):
            figures["perplexity_ratio"] = math.exp(self.extra_loss / self.answers)
        if self.threshold is not None:
            figures |= {"threshold": self.threshold, "crossed": len(self.crossings), "crossings": self.crossings}
        return figures


def _place(example: Example, index: int) -> str:
    return f"{example.place}, scored token {index}" if isinstance(example, TokenExample) else example.place
