"""The figures that `evaluate` reports. docs/fine-tuning.md states each formula."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from refzoo.ops.errors import require

BINS = 10


class Judged(NamedTuple):
    keys: list[str]
    target: Tensor
    log_p: Tensor
    reordered_log_p: Tensor  # with the options in reverse order in the prompt, and put back here


def decision_metrics(questions: Sequence[Judged]) -> dict[str, Any]:
    answers = [int(question.log_p.argmax()) for question in questions]
    said = [question.keys[answer] for question, answer in zip(questions, answers, strict=True)]
    gold = [  # where a soft label ties, each of its best options is right
        question.keys[answer if question.target[answer] == question.target.max() else int(question.target.argmax())]
        for question, answer in zip(questions, answers, strict=True)
    ]
    hits = Counter(key for key, answer in zip(gold, said, strict=True) if key == answer)
    mentions = Counter(gold + said)

    bins: list[list[tuple[float, bool]]] = [[] for _ in range(BINS)]
    for question, key, answer in zip(questions, gold, said, strict=True):
        top = float(question.log_p.max().exp())
        bins[min(int(top * BINS), BINS - 1)].append((top, key == answer))
    reliability = [
        {
            "questions": len(held),
            "probability": fmean(top for top, _ in held),
            "accuracy": fmean(hit for _, hit in held),
        }
        for held in bins
        if held
    ]
    return {
        "questions": len(questions),
        "accuracy": hits.total() / len(questions),
        "macro_f1": fmean(2 * hits[key] / count for key, count in mentions.items()),
        "log_loss": fmean(float(-question.target @ question.log_p) for question in questions),
        "brier": fmean(float((question.log_p.exp() - question.target).square().sum()) for question in questions),
        "calibration_error": sum(b["questions"] * abs(b["probability"] - b["accuracy"]) for b in reliability)
        / len(questions),
        "order_flip_rate": fmean(bool(q.log_p.argmax() != q.reordered_log_p.argmax()) for q in questions),
        "reliability": reliability,
    }


def normalised(text: str) -> str:
    """In lower case, with apostrophes dropped and other punctuation as a space."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("’", "")
    return " ".join("".join(" " if unicodedata.category(char).startswith("P") else char for char in folded).split())


def error_rates(references: list[str], transcripts: list[str]) -> dict[str, float]:
    import jiwer

    plain = [normalised(text) for text in references], [normalised(text) for text in transcripts]
    require(any(plain[0]), "the references have no words, so there is no error rate")
    exact = {"exact_wer": jiwer.wer(references, transcripts), "exact_cer": jiwer.cer(references, transcripts)}
    return {"wer": jiwer.wer(*plain), "cer": jiwer.cer(*plain)} | exact
