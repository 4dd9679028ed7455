"""Commands for fine-tuning and measuring."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import refzoo

from .common import Base, Context, Device, DType, Fused, Json, Model, Packed, Quant, Revision, Task, Tokenizer
from .printing import show

DataFile = Annotated[Path, Argument(help="JSON Lines, a JSON list, CSV or TSV.")]
Output = Annotated[Path, Option("-o", "--output", help="A name that ends in .gguf, or a folder.")]
Question = Annotated[
    str | None, Option(help="For rows of text and label: the instructions, or a question as JSON or a .json file.")
]


def finetune(
    model: Model,
    train_file: DataFile,
    output: Output,
    method: Annotated[str, Option(help="head, lora or full.")] = "lora",
    task: Annotated[str | None, Option(help="decision or classification puts a new head on a backbone.")] = None,
    question: Question = None,
    epochs: Annotated[int | None, Option(help="By default 30 for head, else 3.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate. The default suits the method.")] = None,
    head_lr: Annotated[float | None, Option(help="That of a head under lora or full.")] = None,
    batch_size: Annotated[int, Option(help="Rows in one step, over all processes.")] = 8,
    seed: int = 0,
    rank: Annotated[int, Option(help="Of LoRA.")] = 16,
    target: Annotated[list[str] | None, Option(help="LoRA only on the layers that match, such as '*.q_proj'.")] = None,
    mixed_precision: Annotated[str | None, Option(help="bf16 or fp16.")] = None,
    accumulation: Annotated[int, Option(help="Run a step's rows in at least this many parts.")] = 1,
    gradient_checkpointing: Annotated[bool, Option("--gradient-checkpointing", help="Less memory, more time.")] = False,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    calibrate: Annotated[Path | None, Option(help="Held-out rows to fit a decision model's temperatures on.")] = None,
    quant: Quant = None,
    revision: Revision = None,
    base: Base = None,
    device: Annotated[str | None, Option(help="cpu or cuda. By default, accelerate's choice.")] = None,
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Train a model and export it. Run again after a kill, it resumes."""
    result = refzoo.finetune(
        model,
        train_file,
        output,
        method,
        task,
        question=question,
        calibration_data=calibrate,
        quant=quant,
        device=device,
        packed=packed,
        tokenizer=tokenizer,
        epochs=epochs,
        lr=lr,
        head_lr=head_lr,
        batch_size=batch_size,
        seed=seed,
        rank=rank,
        targets=target,
        mixed_precision=mixed_precision,
        accumulation=accumulation,
        gradient_checkpointing=gradient_checkpointing,
        save_every=save_every,
        revision=revision,
        base=base,
        context=context,
    )
    if os.environ.get("RANK", "0") == "0":  # Under `accelerate launch`, only one process prints.
        show(as_json, result)


def evaluate(
    model: Model,
    test_file: DataFile,
    question: Question = None,
    revision: Revision = None,
    base: Base = None,
    device: Device = "cpu",
    dtype: DType = "float32",
    packed: Packed = False,
    fused: Fused = None,
    tokenizer: Tokenizer = None,
    context: Context = None,
    task: Task = None,
    as_json: Json = False,
) -> None:
    """Measure accuracy (decisions, classifiers), word error rate (speech) or perplexity (text)."""
    figures = refzoo.evaluate(
        model,
        test_file,
        question,
        revision=revision,
        base=base,
        device=device,
        dtype=dtype,
        packed=packed,
        fused=fused,
        tokenizer=tokenizer,
        context=context,
        task=task,
    )
    show(as_json, figures)


def calibrate(
    model: Model,
    held_out_file: DataFile,
    output: Output,
    question: Question = None,
    quant: Quant = None,
    revision: Revision = None,
    base: Base = None,
    device: Device = "cpu",
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Fit a decision model's temperatures on held-out rows."""
    figures = refzoo.calibrate(
        model, held_out_file, output, quant, question, revision=revision, base=base, device=device, context=context
    )
    show(as_json, figures)


def drift(
    model: Model,
    other: Model,
    data_file: DataFile,
    question: Question = None,
    revision: Annotated[str | None, Option(help="A commit, a branch or a tag of MODEL on the hub.")] = None,
    other_revision: Annotated[str | None, Option(help="The same for OTHER.")] = None,
    base: Base = None,
    other_base: Annotated[str | None, Option(help="The same for OTHER.")] = None,
    device: Device = "cpu",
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
        revision=revision,
        other_revision=other_revision,
        base=base,
        other_base=other_base,
        device=device,
        packed=packed,
        context=context,
        task=task,
    )
    show(as_json, figures)
