"""The command that runs a language model."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import refzoo

from .common import (
    Base,
    Context,
    CudaGraph,
    Device,
    DType,
    Fused,
    GpuLayers,
    Json,
    Model,
    Packed,
    Revision,
    Tokenizer,
    load_as,
)
from .printing import print_remark, reader_has_left, to_json


def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="The text, or - for standard input.")],
    chat: Annotated[bool, Option("--chat", help="Send it as a user's message, under the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system prompt. Implies --chat.")] = None,
    thinking: Annotated[
        bool | None, Option(help="The template's enable_thinking. Sampling is advised while it is on.")
    ] = None,
    option: Annotated[list[str] | None, Option(help="Another template option, as NAME=JSON.")] = None,
    max_new_tokens: int = 256,
    temperature: Annotated[float | None, Option(help="Sample. Without this, --top-k or --top-p: greedy.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="Stop before this text. May be repeated.")] = None,
    top_logprobs: Annotated[
        int | None, Option(help="With --json: each token's log-probability, and those of the best so many.")
    ] = None,
    samples: Annotated[int | None, Option(help="Draw so many continuations. With --json they are a list.")] = None,
    revision: Revision = None,
    base: Base = None,
    context: Context = None,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
    dtype: DType = "float32",
    packed: Packed = False,
    fused: Fused = None,
    tokenizer: Tokenizer = None,
    cuda_graph: CudaGraph = False,
    as_json: Json = False,
) -> None:
    """Continue a text, or answer a chat message."""
    template: dict[str, object] = {}
    if system is not None:
        template["system"] = system
    if thinking is not None:
        template["enable_thinking"] = thinking
    template.update(map(_template_option, option or ()))
    decoding = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "stop": stop}
    decoding["top_logprobs"] = top_logprobs
    if top_logprobs is not None and not as_json:
        raise refzoo.RefzooError("--top-logprobs shows only in JSON; add --json")
    text = _read_standard_input() if prompt == "-" else prompt
    loaded = load_as(
        refzoo.LanguageModel,
        model,
        revision=revision,
        base=base,
        context=context,
        device=device,
        gpu_layers=gpu_layers,
        dtype=dtype,
        packed=packed,
        fused=fused,
        tokenizer=tokenizer,
        cuda_graph=cuda_graph,
    )

    is_chat = chat or bool(template)
    if samples is not None:
        draw: Callable[..., list[refzoo.Generation]] = loaded.chat if is_chat else loaded.generate
        drawn = draw(text, max_new_tokens, samples=samples, **template, **decoding)
        print(to_json([_as_json(one) for one in drawn]) if as_json else "\n---\n".join(one.text for one in drawn))
        return
    stream = loaded.stream(text, max_new_tokens, is_chat, **template, **decoding)
    for piece in stream:
        if not as_json:
            print(piece, end="")
        if reader_has_left():
            return
    generation = stream.generation
    assert generation is not None
    if as_json:
        print(to_json(_as_json(generation)))
        return
    print()
    if generation.stop_reason in ("max_new_tokens", "context"):
        print_remark(f"(stopped by {generation.stop_reason})")


def _as_json(generation: "refzoo.Generation") -> dict[str, object]:
    return {key: value for key, value in asdict(generation).items() if value is not None}


def _read_standard_input() -> str:
    from refzoo.loaders.containers.json_files import MAX_BYTES
    from refzoo.records import STANDARD_INPUT, text_lines

    lines = []
    size = 0
    for line in text_lines(STANDARD_INPUT):
        lines.append(line)
        size += len(line)
        if size > MAX_BYTES:
            raise refzoo.RefzooError("the prompt on standard input is over the limit of 64 MiB; shorten it")
    return "".join(lines)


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
