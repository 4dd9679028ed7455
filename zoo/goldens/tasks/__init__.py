"""Each task's run. Nothing else in `goldens/` tells the tasks apart."""

from ..runs import Run
from .decision import DecisionRun
from .speech import SpeechRun
from .text import TextRun

RUNS: dict[str, type[Run]] = {
    TextRun.task: TextRun,
    DecisionRun.task: DecisionRun,
    SpeechRun.task: SpeechRun,
}
