"""Mistakes that only a decision model's port can make."""

from dataclasses import replace

from torch import Tensor

from refzoo.decision.questions import Question
from refzoo.goldens.record.tasks.decision import Probabilities
from refzoo.models import Decision2Config

from .mistake import Mistake, Site


def _without_score_bias(
    site: Site[Probabilities, None], logits: Tensor, question: Question, config: Decision2Config
) -> Tensor:
    return site.right(logits, question, replace(config, score_bias={}))


MISTAKES = (Mistake("the score bias left out", Probabilities, _without_score_bias),)
