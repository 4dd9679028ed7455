"""Turns a task's verdicts into the figures that `evaluate` reports. docs/evaluation.md states each formula."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, cast

import numpy as np

from refzoo.models.decision2 import QUESTION_TYPES
from refzoo.tasks.choice_task import Asked, Judged
from refzoo.tasks.speech_task import Transcribed
from refzoo.tasks.text_task import ScoredText

from .error_rates import RATES, edits_of, error_rates, normaliser_for
from .figures import Figures

BINS = 10  # of the calibration error
Z = 1.959964  # The standard normal has 95% of its mass within this.
RESAMPLES = 1000
FEW_ANSWERS = 10  # llama-perplexity gives no uncertainty for so few.
Interval = list[float]  # the ends of a 95% interval over the choice of rows; none where there is only one row


class Deferred(dict[str, Any]):
    """A dict whose `partial` values are computed each time that they are read.

    A dict of floats takes eight times the memory of their tensor. As a real dict, this still goes into `json.dumps`.
    """

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value() if isinstance(value, partial) else value

    def __iter__(self) -> Iterator[str]:
        """Without an `__iter__` of its own, `dict(self)` would copy the values past `__getitem__`."""
        return super().__iter__()

    def __repr__(self) -> str:
        return repr(dict(self))

    # Unlike dict's own methods, these read through `__getitem__`.
    get: Any = Mapping.get
    items: Any = Mapping.items
    values: Any = Mapping.values
    pop: Any = MutableMapping.pop
    __eq__: Any = Mapping.__eq__
    __ne__: Any = object.__ne__


def figures_of(verdicts: Sequence[object]) -> dict[str, Any]:
    """The verdicts are those of one task, so they are all of one class."""
    if isinstance(verdicts[0], ScoredText):
        return _text_figures(cast(Sequence[ScoredText], verdicts))
    if isinstance(verdicts[0], Transcribed):
        return _speech_figures(cast(Sequence[Transcribed], verdicts))
    return _choice_figures(cast(Sequence[Judged], verdicts))


def _text_figures(texts: Sequence[ScoredText]) -> dict[str, Any]:
    tokens = [text.tokens for text in texts]
    losses = [text.loss * text.tokens for text in texts]
    loss = math.fsum(losses) / sum(tokens)
    interval = ratio_interval(losses, tokens)
    return {
        "perplexity": float(np.exp(loss)),
        "loss": loss,
        "tokens": sum(tokens),
        "intervals": {"perplexity": np.exp(interval).tolist(), "loss": interval} if interval else {},
        "predictions": [text._asdict() for text in texts],
    }


def _speech_figures(clips: Sequence[Transcribed]) -> dict[str, Any]:
    edits = [edits_of(clip.reference, clip.hypothesis, clip.language) for clip in clips]
    intervals = {}
    for rate in RATES:
        made, out_of = zip(*(of_clip[rate] for of_clip in edits), strict=True)
        if interval := ratio_interval(made, out_of):
            intervals[rate] = interval
    predictions = []
    for clip, of_clip in zip(clips, edits, strict=True):
        rates = {rate: of_clip[rate].made / max(of_clip[rate].out_of, 1) for rate in ("wer", "cer")}
        predictions.append({"place": clip.place, "reference": clip.reference, "hypothesis": clip.hypothesis, **rates})
    return {
        **error_rates(edits),
        "normaliser": ", ".join(sorted({normaliser_for(clip.language).name for clip in clips})),
        "clips": len(clips),
        "flagged_chunks": sum(clip.flagged_chunks for clip in clips),
        "intervals": intervals,
        "predictions": predictions,
    }


def _choice_figures(questions: Sequence[Judged]) -> dict[str, Any]:
    figures = details(questions) | {"predictions": list(map(_prediction, questions))}
    if not questions[0].asked.type:  # A classifier has no questions to tell apart.
        return figures
    by_type = defaultdict(list)
    by_id = defaultdict(list)
    for question in questions:
        by_type[question.asked.type].append(question)
        by_id[question.asked.id].append(question)
    figures["by_type"] = {kind: choice_metrics(by_type[kind]) for kind in QUESTION_TYPES if kind in by_type}
    figures["by_question"] = {name: Figures(details(group)) for name, group in by_id.items()}
    return figures


def _prediction(question: Judged) -> Deferred:
    return Deferred(
        place=question.place,
        label=question.label,
        answer=question.answer,
        right=question.is_right,
        probabilities=partial(question.probabilities),
    )


def choice_metrics(questions: Sequence[Judged]) -> dict[str, Any]:
    reliability = _reliability(questions)
    miscalibration = sum(bin["questions"] * abs(bin["probability"] - bin["accuracy"]) for bin in reliability)
    figures = {
        "questions": len(questions),
        "accuracy": fmean(question.is_right for question in questions),
        "macro_f1": _macro_f1(_class_numbers(questions)),
        "log_loss": fmean(question.log_loss for question in questions),
        "brier": fmean(question.brier for question in questions),
        "calibration_error": miscalibration / len(questions),
        "reliability": reliability,
    }
    if questions[0].reordered_log_p is not None:
        figures["order_flip_rate"] = fmean(question.flips for question in questions)
    return figures


def details(questions: Sequence[Judged]) -> dict[str, Any]:
    """The metrics with their intervals. Classes are listed only where all rows answer the same question."""
    figures = choice_metrics(questions) | {"intervals": _intervals(questions)}
    if len({question.asked for question in questions}) > 1:
        return figures
    per_class = _per_class(questions)
    pairs = Counter((question.label, question.answer) for question in questions)

    def answers_to(label: str) -> dict[str, int]:
        return {answer: pairs[label, answer] for answer in per_class}

    confusion = Deferred({label: partial(answers_to, label) for label in per_class})
    return figures | {"per_class": per_class, "confusion": confusion}


def _per_class(questions: Sequence[Judged]) -> dict[str, dict[str, float]]:
    """For each key that occurs as a label or an answer, in the options' order. 0 / 0 counts as 0."""
    hits = Counter(question.label for question in questions if question.is_right)
    labels = Counter(question.label for question in questions)
    answers = Counter(question.answer for question in questions)
    keys = dict.fromkeys(key for question in questions for key in question.keys)
    return {
        key: {
            "precision": hits[key] / max(answers[key], 1),
            "recall": hits[key] / max(labels[key], 1),
            "f1": 2 * hits[key] / (labels[key] + answers[key]),
            "support": labels[key],
        }
        for key in keys
        if key in labels or key in answers
    }


def _class_numbers(questions: Sequence[Judged]) -> np.ndarray:
    """[N, 2]: each row's label and answer. The yes of one question gets another number than the yes of the next."""
    numbers: dict[tuple[Asked, str], int] = defaultdict(lambda: len(numbers))
    return np.array([(numbers[row.asked, row.label], numbers[row.asked, row.answer]) for row in questions])


def _macro_f1(classes: np.ndarray) -> float:
    labels, answers = classes.T
    mentions = np.bincount(classes.ravel())
    hits = np.bincount(labels[labels == answers], minlength=len(mentions))
    return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0]))


def _intervals(questions: Sequence[Judged]) -> dict[str, Interval]:
    classes = _class_numbers(questions)
    count = len(questions)
    found = {
        "accuracy": share_interval(sum(question.is_right for question in questions), count),
        "macro_f1": bootstrap_interval(lambda rows: _macro_f1(classes[rows]), count),
        "log_loss": ratio_interval([question.log_loss for question in questions]),
        "brier": ratio_interval([question.brier for question in questions]),
    }
    if questions[0].reordered_log_p is not None:
        found["order_flip_rate"] = share_interval(sum(question.flips for question in questions), count)
    return {name: interval for name, interval in found.items() if interval}


def _reliability(questions: Sequence[Judged]) -> list[dict[str, float]]:
    """The questions are binned by their top probability. Each bin that has any gives its means."""
    bins = defaultdict(list)
    for question in questions:
        bins[min(int(question.top_probability * BINS), BINS - 1)].append(question)
    return [
        {
            "questions": len(group),
            "probability": fmean(question.top_probability for question in group),
            "accuracy": fmean(question.is_right for question in group),
        }
        for _, group in sorted(bins.items())
    ]


def kl_figures(kls: np.ndarray) -> dict[str, object]:
    """As llama-perplexity defines them; its ± is the standard error. `kls` is reordered, so that no copy is needed."""
    count = len(kls)
    mean = max(float(kls.mean()), 0.0)  # Rounding can make a KL slightly negative.
    median, p99 = np.quantile(kls, (0.5, 0.99), overwrite_input=True).clip(min=0).tolist()
    intervals = {}
    if count > FEW_ANSWERS:
        variance = max(float(kls @ kls) / count - mean**2, 0.0)
        half = Z * math.sqrt(variance / (count - 1))
        intervals["kl"] = [max(mean - half, 0.0), mean + half]
    return {"kl": mean, "kl_median": median, "kl_p99": p99, "intervals": intervals}


def share_interval(hits: int, count: int) -> Interval:
    """Wilson's, which does not shrink to nothing where all or none are hits."""
    middle = hits + Z**2 / 2
    half = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4)
    return [max(0.0, (middle - half) / (count + Z**2)), min(1.0, (middle + half) / (count + Z**2))]


def bootstrap_interval(figure: Callable[[np.ndarray], float], count: int) -> Interval:
    """`figure` takes the indices of rows. They are drawn with a fixed seed, so that a result repeats."""
    if count < 2:
        return []
    generator = np.random.default_rng(0)
    found = [figure(generator.integers(count, size=count)) for _ in range(RESAMPLES)]
    return [float(end) for end in np.quantile(found, (0.025, 0.975), method="nearest")]


def ratio_interval(above: Sequence[float], below: Sequence[float] | None = None) -> Interval:
    """Of Σ above / Σ below, with a term of each for each row. Without `below` that is the mean."""
    tops = np.array(above, dtype=float)
    bottoms = np.ones(len(tops)) if below is None else np.array(below, dtype=float)
    return bootstrap_interval(lambda rows: tops[rows].sum() / max(bottoms[rows].sum(), 1), len(tops))
