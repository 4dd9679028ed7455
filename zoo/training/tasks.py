"""The task for each kind of model."""

from typing import TypedDict, Unpack, cast, overload

from refzoo.ops.errors import require

from ..decision.answering import DecisionModel
from ..model import AnyModel
from ..speech.transcribing import SpeechModel
from ..text.language import LanguageModel
from .base_task import AnyTask
from .decision_rows import GivenQuestion
from .decision_task import DecisionTask
from .speech_task import SpeechTask
from .text_task import TextTask

# Each class takes only its own kind of model and its own examples, which the type of a table cannot say.
TASKS = cast(
    dict[str, type[AnyTask]],
    {
        LanguageModel.task: TextTask,
        DecisionModel.task: DecisionTask,
        SpeechModel.task: SpeechTask,
    },
)


class TaskOptions(TypedDict, total=False):
    """An option that is None counts as not given."""

    question: GivenQuestion | None
    brier: float | None
    kl: float | None


@overload
def training_task(model: LanguageModel) -> TextTask: ...
@overload
def training_task(model: SpeechModel) -> SpeechTask: ...
@overload
def training_task(model: DecisionModel, **options: Unpack[TaskOptions]) -> DecisionTask: ...
@overload
def training_task(model: AnyModel, **options: Unpack[TaskOptions]) -> AnyTask: ...
def training_task(model: AnyModel, **options: object) -> object:
    """The data reader, batch builder and loss for a model, to use in a loop of one's own.

    A decision model takes the options `question`, `brier` and `kl`.
    """
    kind = TASKS[model.task]
    given = {name: value for name, value in options.items() if value is not None}
    known = TaskOptions.__annotations__
    unknown = [name for name in given if name not in known]
    require(not unknown, f"unknown option {', '.join(unknown)}; there are {', '.join(known)}")
    misplaced = [name for name in given if name not in kind.options]
    require(not misplaced, f"{' and '.join(misplaced)} is for decisions; add --task decision")
    return kind(model, **given)


def chosen_task(model: AnyModel, task: str | None) -> type[AnyTask]:
    """The task that a user has named for this model, or else its own."""
    spelt = str(task or model.task).lower()
    name = next((name for name, kind in TASKS.items() if spelt in kind.aliases), spelt)
    is_possible = name == model.task or (name in TASKS and model.task in TASKS[name].converts)
    require(is_possible, f"{model.name} is a {model.task} model, and cannot be trained for the task {name}")
    return TASKS[name]
