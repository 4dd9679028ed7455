"""Arguments that several commands share, and opening a model for a command."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, BadParameter, Option

import refzoo
from refzoo.load_options import FLAGS, LoadOptions, Scope

if TYPE_CHECKING:
    from refzoo.loading import LoadedModel
    from refzoo.models import ModelConfig

Wrapper = TypeVar("Wrapper", bound="LoadedModel")

Model = Annotated[
    str, Argument(help="A GGUF file, a model folder, or a Hugging Face Hub id such as owner/name or owner/name:Q4_K_M.")
]
Revision = Annotated[str | None, Option(help=FLAGS["revision"].help)]
Base = Annotated[str | None, Option(help=FLAGS["base"].help)]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
Quant = Annotated[
    str | None,
    Option(
        help="Type of the saved weights: f32, f16 or bf16. A GGUF can also be q8_0, q5_1, q5_0, q4_1 or q4_0. "
        "K and I types, such as q4_k_m, q6_k or iq4_xs, need refzoo[llama]."
    ),
]
Language = Annotated[str, Option(help="Language of the speech, such as en or de.")]
Punctuation = Annotated[bool, Option(help="Transcribe with punctuation and capital letters.")]
Dither = Annotated[
    bool, Option(help="Add faint, seeded noise to the audio before computing features, as transformers does.")
]
Column = Annotated[
    list[str] | None,
    Option(
        "--column",
        "--columns",
        help="Read a field from a column of another name, as in text=review. FIELD= ignores the field. Repeatable.",
    ),
]
Format = Annotated[
    str | None, Option(help="Format of the data: text, json, csv, tsv or parquet. Default: from the file's extension.")
]


def keywords(parameters: dict[str, Any], **parsed: object) -> dict[str, Any]:
    """A command's `locals()` as the arguments of its function, which has the same names. `parsed` replaces some."""
    own = {name: value for name, value in parameters.items() if name not in ("as_json", "options")}
    return own | parameters.get("options", {}) | parsed


def items_in(given: list[str] | None) -> list[str]:
    """An option may be repeated, or list several items between commas."""
    return [item.strip() for text in given or () for item in text.split(",") if item.strip()]


def pairs_in(given: list[str] | None, form: str = "FIELD=NAME") -> dict[str, str]:
    pairs = {}
    for text in given or ():
        for item in items_in([text]) if text.count("=") > 1 else [text]:
            name, equals, value = item.rpartition("=")
            if not equals:
                raise BadParameter(f"expected {form}, not {item!r}")
            pairs[name.strip()] = value.strip()
    return pairs


def loads(*scopes: Scope) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags of `load`, and those of these `scopes`. Its `**options` gets those given."""

    def with_flags(command: Callable[..., None]) -> Callable[..., None]:
        own = {name: one for name, one in signature(command).parameters.items() if one.kind is not one.VAR_KEYWORD}
        flags = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, Option(help=text)])
            for name, (kind, text, scope) in FLAGS.items()
            if scope in ("model", *scopes) and name not in own
        ]

        @wraps(command)
        def run(**given: object) -> None:
            command(**{name: value for name, value in given.items() if name in own or value is not None})

        run.__signature__ = Signature([*own.values(), *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in (*own.values(), *flags)}
        return run

    return with_flags


def load_as(wrapper: type[Wrapper], source: str, options: LoadOptions) -> Wrapper:
    """Refuses a model of another kind before its weights are read."""
    from refzoo.loaders.registry import architecture_for, architecture_of
    from refzoo.loading import WRAPPERS

    found = WRAPPERS[architecture_of(config_for(source, options)).task]
    if found is not wrapper:
        can_be_opened = found.task in architecture_for(wrapper.task).also_reads
        other_way = f", or add --task {wrapper.task} if it is one for that" if can_be_opened else ""
        raise refzoo.RefzooError(f"{source}: its task is {found.task}; use `refzoo {found.command}`{other_way}")
    loaded = refzoo.load(source, **options)
    assert isinstance(loaded, wrapper)
    return loaded


def config_for(source: str, options: LoadOptions) -> "ModelConfig":
    return refzoo.load_config(
        source, revision=options.get("revision"), base=options.get("base"), task=options.get("task")
    )
