"""Commands for fine-tuning and measuring."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, BadParameter, Option

import refzoo
from refzoo.load_options import KeywordOptions, LoadOptions

from .common import Column, Format, Json, Model, Quant, items_in, keywords, loads, pairs_in
from .printing import show

SECONDS_FOR_THE_FIRST = 30  # to report an error that all processes have met
DataFile = Annotated[Path, Argument(help="The data: JSON Lines, a JSON list, CSV, TSV, Parquet or plain text.")]
Window = Annotated[int | None, Option(help="Split plain text into sequences of this many tokens.")]
Language = Annotated[str | None, Option(help="Language of the speech in rows that do not give one, such as de.")]
Output = Annotated[
    Path, Option("-o", "--output", help="Where to write the model: a .gguf file, or else a Hugging Face folder.")
]
Question = Annotated[
    str | None,
    Option(help="The question that a decision model answers about each text: plain text, JSON or a .json file."),
]


def _class_weights(given: list[str] | None) -> str | dict[str, float] | None:
    if given == ["balanced"]:
        return "balanced"
    form = "balanced or LABEL=NUMBER"
    try:
        return {label: float(weight) for label, weight in pairs_in(given, form).items()} or None
    except ValueError:
        raise BadParameter(f"expected {form}, not {given}") from None


@contextmanager
def _first_process() -> Iterator[bool]:
    """Yields whether this is the first process under `accelerate launch`, which is the only one that prints.

    If the first fails, the launcher stops the rest. Another process reports its error only if that does not happen.
    """
    if os.environ.get("RANK", "0") == "0":
        yield True
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            yield False
    except Exception:
        time.sleep(SECONDS_FOR_THE_FIRST)
        raise


@loads()
def finetune(
    model: Model,
    data: DataFile,
    output: Output,
    method: Annotated[
        str, Option(help="What to train: head (only the head), lora (a LoRA adapter) or full (all weights).")
    ] = "lora",
    task: Annotated[str | None, Option(help="Add a new head to a text model: decision or classification.")] = None,
    question: Question = None,
    eval_data: Annotated[
        Path | None, Option(help="Validation data. The weights that do best on it are the ones saved.")
    ] = None,
    eval_every: Annotated[int | None, Option(help="Validate every this many steps. Default: once per epoch.")] = None,
    patience: Annotated[int | None, Option(help="Stop early after this many validations without improvement.")] = None,
    max_steps: Annotated[int | None, Option(help="Maximum number of optimiser steps.")] = None,
    columns: Column = None,
    format: Format = None,
    window: Window = None,
    language: Language = None,
    shuffle_options: Annotated[
        bool, Option("--shuffle-options", help="Shuffle the options of choices and yes-or-no questions in training.")
    ] = False,
    class_weights: Annotated[
        list[str] | None, Option(help="Weight the loss by class: 'balanced', or LABEL=NUMBER (repeatable).")
    ] = None,
    adapter_only: Annotated[
        bool, Option("--adapter-only", help="Save only the LoRA adapter. If MODEL is an adapter, go on training it.")
    ] = False,
    log_with: Annotated[
        list[str] | None,
        Option(help="Log to an experiment tracker that accelerate supports, such as tensorboard. Repeatable."),
    ] = None,
    epochs: Annotated[
        int | None,
        Option(help="Number of epochs. Default: 30 with --method head; otherwise 3, or 6 with --shuffle-options."),
    ] = None,
    lr: Annotated[float | None, Option(help="Peak learning rate. The default depends on --method.")] = None,
    head_lr: Annotated[
        float | None, Option(help="Learning rate of the decision or classifier head, with --method lora or full.")
    ] = None,
    batch_size: Annotated[int, Option(help="Examples per optimiser step, summed over all processes.")] = 8,
    seed: Annotated[int, Option(help="Random seed for the new weights and the order of the data.")] = 0,
    rank: Annotated[int | None, Option(help="Rank of the LoRA matrices. Default: 16.")] = None,
    alpha: Annotated[
        float | None, Option(help="LoRA alpha: the update is scaled by alpha / rank. Default: twice the rank.")
    ] = None,
    dropout: Annotated[float, Option(help="Dropout probability in the LoRA layers.")] = 0.0,
    targets: Annotated[
        list[str] | None, Option("--target", help="Apply LoRA only to the layers that match, as q_proj. Repeatable.")
    ] = None,
    mixed_precision: Annotated[str | None, Option(help="Train in mixed precision: bf16 or fp16.")] = None,
    accumulation: Annotated[
        int, Option(help="Gradient accumulation: split each batch into at least this many parts, to save memory.")
    ] = 1,
    gradient_checkpointing: Annotated[
        bool,
        Option("--gradient-checkpointing", help="Recompute activations in the backward pass: less memory, but slower."),
    ] = False,
    shard: Annotated[
        bool, Option("--shard", help="With --method full, spread the model over the processes of accelerate launch.")
    ] = False,
    save_every: Annotated[int | None, Option(help="Save a checkpoint every this many steps.")] = None,
    calibration_data: Annotated[
        Path | None, Option("--calibrate", help="Held-out data to calibrate a decision model or a classifier on.")
    ] = None,
    quant: Quant = None,
    teacher: Annotated[
        str | None, Option(help="Distil from this model: the loss is the KL divergence from its predictions.")
    ] = None,
    as_json: Json = False,
    **options: Unpack[KeywordOptions],
) -> None:
    """Fine-tune a model and save the result.

    If it is interrupted, run the same command again to resume from the last checkpoint."""
    given = keywords(
        locals(),
        columns=pairs_in(columns),
        class_weights=_class_weights(class_weights),
        log_with=items_in(log_with),
        targets=items_in(targets) or None,
    )
    with _first_process() as is_first:
        result = refzoo.finetune(**given)
    if is_first:
        show(as_json, result)


@loads("decoding")
def evaluate(
    model: Model,
    data: DataFile,
    question: Question = None,
    columns: Column = None,
    format: Format = None,
    window: Window = None,
    language: Language = None,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Measure a model on test data.

    It reports accuracy for decision models and classifiers, word error rate for speech, and perplexity for text."""
    given = keywords(locals(), columns=pairs_in(columns))
    with _first_process() as is_first:
        figures = refzoo.evaluate(**given, shared=True)
    if is_first:
        show(as_json, figures)


@loads()
def calibrate(
    model: Model,
    data: DataFile,
    output: Output,
    question: Question = None,
    columns: Column = None,
    format: Format = None,
    quant: Quant = None,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Calibrate the probabilities of a decision model or a classifier.

    It fits softmax temperatures on held-out data, and saves the model with them."""
    show(as_json, refzoo.calibrate(**keywords(locals(), columns=pairs_in(columns))))


@loads()
def drift(
    model: Model,
    other: Annotated[str, Argument(help="The version to compare with MODEL, such as a quantised copy.")],
    data: DataFile,
    question: Question = None,
    threshold: Annotated[
        float | None,
        Option(help="List the answers whose probability is above this for one model and below it for the other."),
    ] = None,
    columns: Column = None,
    format: Format = None,
    window: Window = None,
    language: Language = None,
    other_revision: Annotated[str | None, Option(help="Like --revision, but for OTHER.")] = None,
    other_base: Annotated[str | None, Option(help="Like --base, but for OTHER.")] = None,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Compare the outputs of two versions of a model.

    Use it to see what quantising changed, for example."""
    show(as_json, refzoo.drift(**keywords(locals(), columns=pairs_in(columns))))
