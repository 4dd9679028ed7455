"""Commands for checking a port."""

import re
from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Exit, Option

import refzoo
from refzoo.load_options import KeywordOptions, LoadOptions

from .common import Dither, Json, Language, Model, Punctuation, keywords, loads
from .pooling import Dimensions, Instruction, PromptName
from .printing import COMPARISON_FAILED, print_remark, show, show_written

GoldenFile = Annotated[
    Path, Argument(metavar="GOLDEN", help="A golden: a file of reference outputs, written by `refzoo golden`.")
]
OtherModel = Annotated[str | None, Option(help="The model that the golden was recorded from, if it has moved.")]
Arithmetic = Annotated[
    str | None,
    Option(
        help="Precision that your implementation computes in, which sets the tolerances: float32, float16, "
        "bfloat16, ggml or int8."
    ),
]
CacheType = Annotated[
    str | None, Option(help="Type of your implementation's KV cache: float16, bfloat16, q8_0, int8, fp8 or q4_0.")
]
Tolerance = Annotated[
    list[str] | None,
    Option(
        metavar="PATTERN=LIMIT",
        help="Your own error limit for the tensors that match, as in 'lm_head=1e-4'. Repeatable.",
    ),
]
Explain = Annotated[bool, Option(help="Search for the likely cause of a mismatch.")]


def parse_ids(text: str | None, flag: str) -> list[int] | None:
    """Whole numbers between commas or spaces, with or without brackets."""
    if text is None:
        return None
    words = re.findall(r"[^\s,;]+", text.strip().strip("[]()"))
    if not all(re.fullmatch(r"[0-9]{1,10}", word) for word in words):
        raise refzoo.RefzooError(f"{flag} takes token ids, as '1,2,3', not {text!r:.60}")
    return [int(word) for word in words]


def parse_tolerances(entries: list[str] | None) -> dict[str, float] | None:
    """A limit with no pattern is for every tensor."""
    limits = {}
    for entry in entries or ():
        pattern, _, limit = entry.rpartition("=")
        try:
            limits[pattern.strip() or "**"] = float(limit)
        except ValueError:
            raise refzoo.RefzooError(f"--tolerance takes PATTERN=LIMIT, as 'lm_head=1e-4', not {entry!r}") from None
    return limits or None


@loads("replay")
def golden(
    model: Model,
    output: Annotated[Path, Option("-o", "--output", help="The safetensors file to write.")],
    prompt: Annotated[
        str | None, Option(help="Input text for a language model, an embedding model or a classifier.")
    ] = None,
    prompt_ids: Annotated[
        str | None, Option("--prompt-ids", "--ids", help="Token ids to use instead of --prompt, as in '1,2,3'.")
    ] = None,
    query: Annotated[str | None, Option(help="Query for a reranker.")] = None,
    document: Annotated[str | None, Option(help="Document for a reranker.")] = None,
    request: Annotated[Path | None, Option(help="JSON file with one request for a decision model.")] = None,
    audio: Annotated[Path | None, Option(help="Audio clip of up to 35 seconds for a speech model.")] = None,
    encoder_states: Annotated[
        Path | None, Option(help="A .npy file of encoder outputs, to use instead of --audio.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Apply the chat template to the prompt.")] = False,
    steps: Annotated[int, Option(help="Number of decoding steps to record after the prompt.")] = 4,
    step_ids: Annotated[
        str | None, Option(help="Token ids to feed in those steps, instead of the greedy tokens.")
    ] = None,
    patterns: Annotated[
        list[str] | None, Option("--only", help="Record only the modules that match, as 'model.layers.*'. Repeatable.")
    ] = None,
    dtype: Annotated[str, Option(help="Precision to compute in: float32 or float64.")] = "float32",
    instruction: Instruction = None,
    prompt_name: PromptName = None,
    dimensions: Dimensions = None,
    language: Language = "en",
    punctuation: Punctuation = True,
    dither: Dither = True,
    as_json: Json = False,
    **options: Unpack[KeywordOptions],
) -> None:
    """Record reference outputs for one input.

    The file, a golden, holds every module's output. Test your implementation against it with `refzoo compare`."""
    given = keywords(locals(), step_ids=parse_ids(step_ids, "--step-ids"))
    from refzoo.goldens.record.stored_golden import read_golden
    from refzoo.loaders.memory import human_size
    from refzoo.ops.errors import require

    if given.pop("prompt_ids") is not None:
        require(prompt is None, "give --prompt or --prompt-ids, not both")
        given["prompt"] = parse_ids(prompt_ids, "--prompt-ids")
    path = refzoo.golden(**given)
    size = path.stat().st_size
    shares = read_golden(path).float16_shares()
    fullest = max(shares, key=shares.__getitem__)
    text = f"wrote {path} ({human_size(size)})\nnearest to overflowing float16: {fullest}, at {shares[fullest]:.2%}"
    show(as_json, {"path": path, "bytes": size, "float16_shares": shares}, text)


@loads("replay")
def compare(
    golden: GoldenFile,
    candidate: Annotated[
        Path, Argument(help="Your implementation's tensors, a server's saved reply, or a GGUF to run in llama.cpp.")
    ],
    model: OtherModel = None,
    arithmetic: Arithmetic = None,
    cache_type: CacheType = None,
    require: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Fail if the candidate lacks the tensors that match. Repeatable."),
    ] = None,
    require_replay: Annotated[
        bool,
        Option(
            "--require-replay",
            help="Fail if the golden's model is not available to recompute each module from your inputs.",
        ),
    ] = False,
    tolerance: Tolerance = None,
    names: Annotated[Path | None, Option(help="JSON file that maps your tensor names to the golden's.")] = None,
    explain: Explain = True,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Compare your implementation with a golden.

    It reports the first tensor that is wrong, and the likely cause."""
    given = keywords(locals(), tolerance=parse_tolerances(tolerance))
    report = refzoo.compare(**given, on_verdict=print_remark if as_json else lambda verdict: show(False, verdict))
    show(as_json, report, report.details())
    if not report.passed:
        raise Exit(COMPARISON_FAILED)


def export(
    golden_file: GoldenFile,
    out: Annotated[
        Path, Argument(help="Where to write: a GGUF file for a text model, or a folder for a speech model.")
    ],
    model: OtherModel = None,
    revision: Annotated[str | None, Option(help="Hub commit of that model. Default: the golden's.")] = None,
    base: Annotated[str | None, Option(help="Base model, if that model is an adapter. Default: the golden's.")] = None,
    as_json: Json = False,
) -> None:
    """Convert a golden for llama.cpp or transcribe.cpp.

    A text model's becomes a file for `llama-results --check`, and a speech model's a transcribe.cpp tensor dump."""
    show_written(as_json, refzoo.export_golden(golden_file, out, model, revision=revision, base=base))


def vectors(
    out: Annotated[Path, Argument(help="The safetensors file to write.")],
    seed: Annotated[int, Option(help="Seed of the random inputs.")] = 0,
    as_json: Json = False,
) -> None:
    """Write test vectors for single operations.

    They cover RoPE, the norms, attention and each quantisation format."""
    show_written(as_json, refzoo.op_vectors(out, seed))
