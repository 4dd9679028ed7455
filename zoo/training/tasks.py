"""The task for each kind of model."""

from typing import TypedDict, Unpack, cast, overload

from refzoo.ops.errors import RefzooError, require

from ..classifying.classifying import ClassifierModel
from ..decision.answering import DecisionModel
from ..model import AnyModel
from ..pooled import FromLanguageModel
from ..speech.transcribing import SpeechModel
from ..text.language import LanguageModel
from .base_task import AnyTask
from .classifier_task import ClassifierTask
from .decision_rows import GivenQuestion
from .decision_task import DecisionTask
from .fields import Columns
from .speech_task import SpeechTask
from .text_task import TextTask

# Each class takes only its own kind of model and its own examples, which the type of a table cannot say.
TASKS = cast(
    dict[str, type[AnyTask]],
    {
        LanguageModel.task: TextTask,
        DecisionModel.task: DecisionTask,
        ClassifierModel.task: ClassifierTask,
        SpeechModel.task: SpeechTask,
    },
)


class TaskOptions(TypedDict, total=False):
    """An option that is None counts as not given."""

    question: GivenQuestion | None
    brier: float | None
    kl: float | None
    columns: Columns | None
    window: int | None


@overload
def training_task(model: LanguageModel, **options: Unpack[TaskOptions]) -> TextTask: ...
@overload
def training_task(model: ClassifierModel, **options: Unpack[TaskOptions]) -> ClassifierTask: ...
@overload
def training_task(model: SpeechModel, **options: Unpack[TaskOptions]) -> SpeechTask: ...
@overload
def training_task(model: DecisionModel, **options: Unpack[TaskOptions]) -> DecisionTask: ...
@overload
def training_task(model: AnyModel, **options: Unpack[TaskOptions]) -> AnyTask: ...
def training_task(model: AnyModel, **options: object) -> object:
    """The data reader, batch builder and loss for a model, to use in a loop of one's own.

    Each takes `columns`. A decision model also takes `question`, `brier` and `kl`, and a language model `window`.
    An embedder or a reranker is taken as the language model in its folder.
    """
    model = as_taken_for(model, None)
    kind = TASKS[model.task]
    given = {name: value for name, value in options.items() if value is not None}
    known = TaskOptions.__annotations__
    unknown = [name for name in given if name not in known]
    require(not unknown, f"unknown option {', '.join(unknown)}; there are {', '.join(known)}")
    columns = cast(Columns | None, given.pop("columns", None))
    require("window" not in given or "window" in kind.options, "window is for a language model's texts; leave it out")
    misplaced = [name for name in given if name not in kind.options]
    advice = "add --task decision" if model.task in DecisionTask.converts else "leave it out"
    require(not misplaced, f"{' and '.join(misplaced)} is for decisions; {advice}")
    task = kind(model, **given)
    task.columns = columns
    return task


def task_named(task: str) -> str:
    spelt = str(task).lower()
    return next((name for name, kind in TASKS.items() if spelt in kind.aliases), spelt)


def as_taken_for(model: AnyModel, task: str | None) -> AnyModel:
    """An embedder or a reranker has no training of its own. Unless `task` converts it, its language model stands in."""
    if not isinstance(model, FromLanguageModel):
        return model
    if task:
        kind = TASKS.get(task_named(task))
        if kind is None or model.task in kind.converts:
            return model
    try:
        return model.language_model
    except RefzooError as error:
        cause = f"{model.name} is for the task {model.task}, which refzoo does not train or measure"
        advice = "finetune --task classification can put a classifier on it"
        raise RefzooError(f"{cause}, and it has no language model ({error}); {advice}") from None


def chosen_task(model: AnyModel, task: str | None) -> type[AnyTask]:
    """The task that a user has named for this model, or else its own."""
    name = task_named(task or model.task)
    require(name in TASKS, f"{model.name} cannot be trained for the task {name}; the tasks are {', '.join(TASKS)}")
    is_possible = name == model.task or model.task in TASKS[name].converts
    require(is_possible, f"{model.name} is a {model.task} model, and cannot be trained for the task {name}")
    return TASKS[name]
