"""The commands that give one result for each text of a file: embed, rerank and classify."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import refzoo

from .common import Base, Context, Device, DType, GpuLayers, Json, Model, Packed, Revision, Task, Tokenizer, load_as
from .printing import print_warning, show

if TYPE_CHECKING:
    from torch import Tensor

TextsFile = Annotated[
    Path,
    Argument(
        metavar="FILE",
        help="A text on each line; JSON Lines or a JSON list, of strings or of objects with 'text'; "
        "or a table with a column 'text'. - for standard input.",
    ),
]
Format = Annotated[
    str | None, Option("--format", help="text, json, csv or tsv. By default, the file's name or first line tells.")
]
BatchSize = Annotated[int, Option(help="The most texts that run together.")]
Instruction = Annotated[str | None, Option(help="For a reranker: its task, in place of the model's own.")]
PromptName = Annotated[str | None, Option(help="For an embedder: one of its prompts, such as query.")]
Dimensions = Annotated[int | None, Option(help="For an embedder: keep so many values, and normalise them again.")]


def embed(
    model: Model,
    file: TextsFile,
    output: Annotated[Path | None, Option("-o", "--output", help="Write the vectors to this .npy file.")] = None,
    prompt_name: PromptName = None,
    prompt: Annotated[str | None, Option(help="Put this before each text.")] = None,
    dimensions: Dimensions = None,
    batch_size: BatchSize = 32,
    form: Format = None,
    revision: Revision = None,
    base: Base = None,
    context: Context = None,
    task: Task = None,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
    dtype: DType = "float32",
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
) -> None:
    """Give each text a vector of unit length, as JSON Lines in the file's order."""
    from refzoo.text_files import TextFile
    from refzoo.vector_files import npy_target, write_rows

    from .text_jobs import TextJob, numbers

    target = None if output is None else npy_target(output)
    texts = TextFile(file, ("text",), form)
    loaded = load_as(
        refzoo.EmbeddingModel,
        model,
        revision=revision,
        base=base,
        context=context,
        task=task,
        device=device,
        gpu_layers=gpu_layers,
        dtype=dtype,
        packed=packed,
        tokenizer=tokenizer,
    )
    prompt = loaded.chosen_prompt(prompt_name, prompt)
    run = partial(loaded.embed, prompt=prompt, dimensions=dimensions, batch_size=batch_size)
    no_vectors = run([])  # This checks the options, so that no line is blamed for them.
    job = TextJob(texts, loaded.activity, partial(loaded.input_ids, prompt=prompt), run)
    if target is None:
        job.print(lambda vector: {"embedding": numbers(vector)}, as_json)
        return
    shape = [write_rows(target, no_vectors, job.rows()), no_vectors.shape[1]]
    show(as_json, {"path": target, "shape": shape}, f"wrote {target} {shape}")


def rerank(
    model: Model,
    query: Annotated[str, Argument(help="What the documents are scored against.")],
    file: TextsFile,
    instruction: Instruction = None,
    batch_size: BatchSize = 32,
    form: Format = None,
    revision: Revision = None,
    base: Base = None,
    context: Context = None,
    task: Task = None,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
    dtype: DType = "float32",
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
) -> None:
    """Score each document against a query, as JSON Lines in the file's order. 'document' may stand for 'text'."""
    from refzoo.text_files import TextFile

    from .text_jobs import TextJob, numbers

    def describe(logits: "Tensor") -> dict[str, object]:
        score, _ = numbers(logits.softmax(-1))
        (difference,) = numbers(logits[:1] - logits[1:])
        return {"score": score, "logit_difference": difference}

    texts = TextFile(file, ("text", "document"), form)
    loaded = load_as(
        refzoo.RerankModel,
        model,
        revision=revision,
        base=base,
        context=context,
        task=task,
        device=device,
        gpu_layers=gpu_layers,
        dtype=dtype,
        packed=packed,
        tokenizer=tokenizer,
    )
    run = partial(loaded.answer_logits, query, instruction=instruction, batch_size=batch_size)
    run([])  # This checks the query and the options, so that no line is blamed for them.
    check = partial(loaded.input_ids, query, instruction=instruction)
    TextJob(texts, loaded.activity, check, run).print(describe, as_json)


def classify(
    model: Model,
    file: TextsFile,
    batch_size: BatchSize = 32,
    form: Format = None,
    revision: Revision = None,
    base: Base = None,
    context: Context = None,
    task: Task = None,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
    dtype: DType = "float32",
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
) -> None:
    """Give each text its labels' probabilities, as JSON Lines in the file's order."""
    from refzoo.text_files import TextFile

    from .text_jobs import TextJob

    texts = TextFile(file, ("text",), form)
    loaded = load_as(
        refzoo.ClassifierModel,
        model,
        revision=revision,
        base=base,
        context=context,
        task=task,
        device=device,
        gpu_layers=gpu_layers,
        dtype=dtype,
        packed=packed,
        tokenizer=tokenizer,
    )
    run = partial(loaded.logits, batch_size=batch_size)
    run([])  # This checks the options, so that no line is blamed for them.
    labels = loaded.labels
    if len(set(labels)) < len(labels):
        print_warning(f"{model}: two labels have one name, so each label is given with its number")
        labels = [f"{index}: {label}" for index, label in enumerate(labels)]
    TextJob(texts, loaded.activity, loaded.input_ids, run).print(partial(_classified, loaded, labels), as_json)


def _classified(model: "refzoo.ClassifierModel", labels: list[str], logits: "Tensor") -> dict[str, object]:
    """Only labels that exclude each other have a winner, and a regression has no probabilities."""
    from .text_jobs import numbers

    result: dict[str, object] = {}
    if model.config.activation == "softmax":
        result["label"] = labels[int(logits.argmax())]
    if model.config.activation != "none":
        result["probabilities"] = dict(zip(labels, numbers(model.probabilities(logits)), strict=True))
    result["logits"] = dict(zip(labels, numbers(logits), strict=True))
    return result
