"""Commands about checkpoint files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import refzoo

from .common import Base, DType, Json, Model, Quant, Revision, Task, Tokenizer
from .printing import show, show_written

Out = Annotated[Path, Argument(help="A name that ends in .gguf, or a folder.")]


def inspect(
    model: Model,
    metadata: Annotated[bool, Option("--metadata", help="Also list every key.")] = False,
    tensors: Annotated[bool, Option("--tensors", help="Also list every tensor.")] = False,
    revision: Revision = None,
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Describe a checkpoint without reading its weights."""
    show(as_json, refzoo.inspect(model, metadata, tensors, revision=revision, base=base))


def convert(
    model: Model,
    out: Out,
    quant: Quant = None,
    revision: Revision = None,
    base: Base = None,
    dtype: DType = "float32",
    tokenizer: Tokenizer = None,
    task: Task = None,
    as_json: Json = False,
) -> None:
    """Write a model as a GGUF or a hub folder."""
    from refzoo.loaders.saving import check_target
    from refzoo.loading import config_of

    check_target(out, quant, config_of(model, revision, base, task))
    loaded = refzoo.load(model, dtype=dtype, tokenizer=tokenizer, revision=revision, base=base, task=task)
    show_written(as_json, loaded.save(out, quant))


def tiny(
    architecture: Annotated[str, Argument(help="A model type that refzoo runs. Any other word gets a list of them.")],
    out: Out,
    seed: int = 0,
    quant: Quant = None,
    backbone: Annotated[str | None, Option(help="For a head, such as decision2: the text model under it.")] = None,
    as_json: Json = False,
) -> None:
    """Write a small checkpoint with seeded random weights."""
    path = refzoo.tiny(architecture, out, seed, quant, backbone=backbone)
    show_written(as_json, path)
