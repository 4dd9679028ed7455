"""Each task's run. Nothing else in `goldens/` tells the tasks apart."""

from ..runs import Run
from .classification import ClassificationRun
from .decision import DecisionRun
from .embedding import EmbeddingRun
from .rerank import RerankRun
from .speech import SpeechRun
from .text import TextRun

RUNS: dict[str, type[Run]] = {
    TextRun.task: TextRun,
    DecisionRun.task: DecisionRun,
    EmbeddingRun.task: EmbeddingRun,
    RerankRun.task: RerankRun,
    ClassificationRun.task: ClassificationRun,
    SpeechRun.task: SpeechRun,
}
