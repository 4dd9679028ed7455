"""Each task's run."""

from refzoo.goldens.record.runs import Run

from .decision import DecisionRun
from .decoding import TextRun
from .embedding import EmbeddingRun
from .scoring import ClassificationRun, RerankRun
from .speech import SpeechRun

_RUNS: list[type[Run]] = [TextRun, DecisionRun, EmbeddingRun, RerankRun, ClassificationRun, SpeechRun]
RUNS: dict[str, type[Run]] = {run.task: run for run in _RUNS}
