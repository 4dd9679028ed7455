"""The task for each kind of model."""

from typing import Any

from refzoo.ops.errors import require

from ..model import Model
from .decision_task import DecisionTask
from .task import Task
from .token_tasks import SpeechTask, TextTask

TASKS: dict[str, type[Task]] = {"decision": DecisionTask, "text": TextTask, "speech": SpeechTask}


def training_task(model: Model, **options: Any) -> Any:
    """The data reader, batch builder and loss for a model, to use in a loop of one's own.

    A decision model takes the options `question`, `brier` and `kl`.
    """
    given = {name: value for name, value in options.items() if value is not None}
    require(not given or model.task == "decision", f"{' and '.join(given)} is for decisions; add --task decision")
    return TASKS[model.task](model, **given)
