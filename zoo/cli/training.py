"""Commands for fine-tuning and measuring."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

import refzoo

from .common import (
    DEVICES,
    Base,
    Context,
    Device,
    DType,
    Fused,
    GpuLayers,
    Json,
    Model,
    Packed,
    Quant,
    Revision,
    Task,
    Tokenizer,
)
from .printing import show

if TYPE_CHECKING:
    from refzoo.training.base_task import ClassWeights

SECONDS_FOR_THE_FIRST = 30  # to report an error that all processes have met
DataFile = Annotated[Path, Argument(help="JSON Lines, a JSON list, CSV, TSV, Parquet, or a text.")]
Column = Annotated[list[str] | None, Option("--column", "--columns", help="FIELD=NAME, such as text=sentence.")]
Window = Annotated[int | None, Option(help="Cut each plain text into windows of this many tokens.")]
Output = Annotated[Path, Option("-o", "--output", help="A name that ends in .gguf, or a folder.")]
Question = Annotated[
    str | None, Option(help="For rows of text and label: the instructions, or a question as JSON or a .json file.")
]


def _items(given: list[str] | None) -> list[str]:
    """An option may be repeated, or list several items between commas."""
    return [item.strip() for text in given or () for item in text.split(",") if item.strip()]


def _pairs(given: list[str] | None, form: str) -> dict[str, str]:
    pairs = {}
    for text in given or ():
        for item in _items([text]) if text.count("=") > 1 else [text]:
            name, equals, value = item.rpartition("=")
            if not equals:
                raise BadParameter(f"expected {form}, not {item!r}")
            pairs[name.strip()] = value.strip()
    return pairs


def _class_weights(given: list[str] | None) -> "ClassWeights | None":
    if given == ["balanced"]:
        return "balanced"
    form = "balanced or LABEL=NUMBER"
    try:
        return {label: float(weight) for label, weight in _pairs(given, form).items()} or None
    except ValueError:
        raise BadParameter(f"expected {form}, not {given}") from None


@contextmanager
def _one_voice() -> Iterator[bool]:
    """Gives whether this process speaks. Under `accelerate launch` that is the first alone.

    The launcher stops the others when it fails. So another one reports an error only if it is still running later.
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


def finetune(
    model: Model,
    train_file: DataFile,
    output: Output,
    method: Annotated[str, Option(help="head, lora or full.")] = "lora",
    task: Annotated[str | None, Option(help="decision or classification puts a new head on a backbone.")] = None,
    question: Question = None,
    eval_data: Annotated[Path | None, Option(help="Rows to validate on. The best weights are exported.")] = None,
    eval_every: Annotated[int | None, Option(help="Steps between validations. By default, an epoch's.")] = None,
    patience: Annotated[int | None, Option(help="Stop after this many validations with no new best.")] = None,
    max_steps: Annotated[int | None, Option(help="Take at most this many steps.")] = None,
    column: Column = None,
    window: Window = None,
    shuffle_options: Annotated[bool, Option("--shuffle-options", help="Vary the order of a choice's options.")] = False,
    class_weights: Annotated[list[str] | None, Option(help="balanced, or LABEL=NUMBER.")] = None,
    adapter_only: Annotated[bool, Option("--adapter-only", help="Write the LoRA without its base.")] = False,
    log_with: Annotated[list[str] | None, Option(help="A tracker of accelerate's, such as tensorboard.")] = None,
    epochs: Annotated[int | None, Option(help="By default 30 for head, else 3, or 6 with --shuffle-options.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate. The default suits the method.")] = None,
    head_lr: Annotated[float | None, Option(help="That of a head under lora or full.")] = None,
    batch_size: Annotated[int, Option(help="Rows in one step, over all processes.")] = 8,
    seed: int = 0,
    rank: Annotated[int, Option(help="Of LoRA.")] = 16,
    alpha: Annotated[float | None, Option(help="Of LoRA. By default, twice the rank.")] = None,
    dropout: Annotated[float, Option(help="Of LoRA.")] = 0.0,
    target: Annotated[list[str] | None, Option(help="LoRA only on the layers that match, such as q_proj.")] = None,
    mixed_precision: Annotated[str | None, Option(help="bf16 or fp16.")] = None,
    accumulation: Annotated[int, Option(help="Run a step's rows in at least this many parts.")] = 1,
    gradient_checkpointing: Annotated[bool, Option("--gradient-checkpointing", help="Less memory, more time.")] = False,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    calibrate: Annotated[Path | None, Option(help="Held-out rows to fit a decision model's temperatures on.")] = None,
    quant: Quant = None,
    revision: Revision = None,
    base: Base = None,
    device: Annotated[str | None, Option(help=f"{DEVICES} By default, accelerate's choice.")] = None,
    gpu_layers: GpuLayers = None,
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Train a model and export it. Run again after a kill, it resumes."""
    with _one_voice() as speaks:
        result = refzoo.finetune(
            model,
            train_file,
            output,
            method,
            task,
            question=question,
            eval_data=eval_data,
            eval_every=eval_every,
            patience=patience,
            max_steps=max_steps,
            columns=_pairs(column, "FIELD=NAME"),
            window=window,
            shuffle_options=shuffle_options,
            class_weights=_class_weights(class_weights),
            adapter_only=adapter_only,
            log_with=_items(log_with),
            calibration_data=calibrate,
            quant=quant,
            device=device,
            gpu_layers=gpu_layers,
            packed=packed,
            tokenizer=tokenizer,
            epochs=epochs,
            lr=lr,
            head_lr=head_lr,
            batch_size=batch_size,
            seed=seed,
            rank=rank,
            alpha=alpha,
            dropout=dropout,
            targets=_items(target) or None,
            mixed_precision=mixed_precision,
            accumulation=accumulation,
            gradient_checkpointing=gradient_checkpointing,
            save_every=save_every,
            revision=revision,
            base=base,
            context=context,
        )
    if speaks:
        show(as_json, result)


def evaluate(
    model: Model,
    test_file: DataFile,
    question: Question = None,
    column: Column = None,
    window: Window = None,
    revision: Revision = None,
    base: Base = None,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
    dtype: DType = "float32",
    packed: Packed = False,
    fused: Fused = None,
    tokenizer: Tokenizer = None,
    context: Context = None,
    task: Task = None,
    as_json: Json = False,
) -> None:
    """Measure accuracy (decisions, classifiers), word error rate (speech) or perplexity (text)."""
    with _one_voice() as speaks:
        figures = refzoo.evaluate(
            model,
            test_file,
            question,
            columns=_pairs(column, "FIELD=NAME"),
            window=window,
            shared=True,
            revision=revision,
            base=base,
            device=device,
            gpu_layers=gpu_layers,
            dtype=dtype,
            packed=packed,
            fused=fused,
            tokenizer=tokenizer,
            context=context,
            task=task,
        )
    if speaks:
        show(as_json, figures)


def calibrate(
    model: Model,
    held_out_file: DataFile,
    output: Output,
    question: Question = None,
    column: Column = None,
    quant: Quant = None,
    revision: Revision = None,
    base: Base = None,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Fit a decision model's temperatures on held-out rows."""
    figures = refzoo.calibrate(
        model,
        held_out_file,
        output,
        quant,
        question,
        columns=_pairs(column, "FIELD=NAME"),
        revision=revision,
        base=base,
        device=device,
        gpu_layers=gpu_layers,
        context=context,
    )
    show(as_json, figures)


def drift(
    model: Model,
    other: Model,
    data_file: DataFile,
    question: Question = None,
    threshold: Annotated[float | None, Option(help="List the answers whose probability crosses this.")] = None,
    column: Column = None,
    window: Window = None,
    revision: Annotated[str | None, Option(help="A commit, a branch or a tag of MODEL on the hub.")] = None,
    other_revision: Annotated[str | None, Option(help="The same for OTHER.")] = None,
    base: Base = None,
    other_base: Annotated[str | None, Option(help="The same for OTHER.")] = None,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
    packed: Packed = False,
    context: Context = None,
    task: Task = None,
    as_json: Json = False,
) -> None:
    """Show how the answers differ between two files of one model."""
    figures = refzoo.drift(
        model,
        other,
        data_file,
        question,
        threshold=threshold,
        columns=_pairs(column, "FIELD=NAME"),
        window=window,
        revision=revision,
        other_revision=other_revision,
        base=base,
        other_base=other_base,
        device=device,
        gpu_layers=gpu_layers,
        packed=packed,
        context=context,
        task=task,
    )
    show(as_json, figures)
