"""Commands about checkpoint files."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Option

import refzoo
from refzoo.load_options import LoadOptions

from .common import Base, Json, Model, Quant, Revision, config_for, loads
from .printing import show, show_written

Out = Annotated[Path, Argument(help="Where to write the model: a .gguf file, or else a Hugging Face folder.")]


def inspect(
    model: Model,
    metadata: Annotated[bool, Option("--metadata", help="Also list all metadata keys and values.")] = False,
    tensors: Annotated[bool, Option("--tensors", help="Also list every tensor's name, type and shape.")] = False,
    revision: Revision = None,
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Show a model's architecture and size.

    No weights are loaded, and it works on models that refzoo cannot run."""
    show(as_json, refzoo.inspect(model, metadata, tensors, revision=revision, base=base))


@loads()
def convert(
    model: Model,
    out: Out,
    quant: Quant = None,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Convert or quantise a model.

    The result is a GGUF file or a Hugging Face folder."""
    from refzoo.loaders.saving import check_target

    check_target(out, quant, config_for(model, options))
    loaded = refzoo.load(model, **options)
    show_written(as_json, loaded.save(out, quant))


def tiny(
    architecture: Annotated[str, Argument(help="Model type, such as qwen3. An unknown name prints the list of types.")],
    out: Out,
    seed: Annotated[int, Option(help="Seed of the random weights.")] = 0,
    quant: Quant = None,
    backbone: Annotated[
        str | None, Option(help="Backbone of a model with a head, such as decision2. Default: qwen3.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a tiny model with random weights, for tests."""
    show_written(as_json, refzoo.tiny(architecture, out, seed, quant, backbone=backbone))
