"""The command that runs a language model."""

from dataclasses import asdict
from typing import Annotated, Any, Unpack

from typer import Argument, Option

import refzoo
from refzoo.load_options import LoadOptions

from .common import Json, Model, load_as, loads
from .printing import print_remark, print_text, show


@loads("decoding")
def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="The prompt, or - to read it from standard input.")],
    chat: Annotated[
        bool, Option("--chat", help="Treat the prompt as a user message and apply the chat template.")
    ] = False,
    system: Annotated[str | None, Option(help="System prompt. Implies --chat.")] = None,
    thinking: Annotated[
        bool | None,
        Option(help="Turn a reasoning model's thinking on or off. Implies --chat. Use sampling with thinking."),
    ] = None,
    option: Annotated[
        list[str] | None, Option(help="Set a variable of the chat template, as NAME=JSON. Implies --chat. Repeatable.")
    ] = None,
    max_new_tokens: Annotated[int, Option(help="Maximum number of tokens to generate.")] = 256,
    temperature: Annotated[
        float | None, Option(help="Sampling temperature. Decoding is greedy unless this, --top-k or --top-p is given.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample from only this many most likely tokens.")] = None,
    top_p: Annotated[
        float | None, Option(help="Sample from the most likely tokens whose probabilities add up to this.")
    ] = None,
    seed: Annotated[int | None, Option(help="Random seed, to make sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(help="Stop when this text is generated, and leave it out. Repeatable.")
    ] = None,
    top_logprobs: Annotated[
        int | None,
        Option(help="Report the log-probabilities of each token and of this many top candidates. Needs --json."),
    ] = None,
    samples: Annotated[
        int | None, Option(help="Number of continuations to sample. With --json they are a list.")
    ] = None,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Continue a text, or answer a chat message."""
    from refzoo.data.records import STANDARD_INPUT, text_lines, whole_text

    template: dict[str, Any] = {}
    if system is not None:
        template["system"] = system
    if thinking is not None:
        template["enable_thinking"] = thinking
    template.update(map(_template_option, option or ()))
    decoding: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "stop": stop}
    decoding["top_logprobs"] = top_logprobs
    if top_logprobs is not None and not as_json:
        raise refzoo.RefzooError("--top-logprobs shows only in JSON; add --json")
    text = whole_text(text_lines(STANDARD_INPUT)) if prompt == "-" else prompt
    loaded = load_as(refzoo.LanguageModel, model, options)

    is_chat = chat or bool(template)
    if samples is not None:
        draw = loaded.chat if is_chat else loaded.generate
        drawn = draw(text, max_new_tokens, samples=samples, **template, **decoding)
        if as_json:
            show(as_json, [_as_json(one) for one in drawn])
        else:
            print_text("\n---\n".join(one.text for one in drawn))
        return
    stream = loaded.stream(text, max_new_tokens, is_chat, **template, **decoding)
    for piece in stream:
        if not as_json and not print_text(piece, end=""):
            return
    generation = stream.generation
    assert generation is not None
    show(as_json, _as_json(generation), "")
    if not as_json and generation.stop_reason in ("max_new_tokens", "context"):
        print_remark(f"(stopped by {generation.stop_reason})")


def _as_json(generation: "refzoo.Generation") -> dict[str, object]:
    return {key: value for key, value in asdict(generation).items() if value is not None}


def _template_option(text: str) -> tuple[str, object]:
    from refzoo.loaders.containers.json_files import parse_json
    from refzoo.text.options import Options

    name, _, value = text.partition("=")
    if name in (*vars(Options()), "chat", "messages", "prompt", "self"):
        raise refzoo.RefzooError(f"--option {text}: {name} is not a template option; see --help for its own flag")
    try:
        return name, parse_json(value)
    except refzoo.RefzooError:
        raise refzoo.RefzooError(f"--option {text}: write NAME=JSON, such as flag=true or 'name=\"text\"'") from None
