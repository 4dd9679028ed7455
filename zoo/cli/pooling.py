"""The commands that give one result for each text of a file: embed, rerank and classify."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from typer import Argument, Option

import refzoo
from refzoo.load_options import LoadOptions

from .common import Column, Format, Json, Model, load_as, loads, pairs_in
from .printing import show

if TYPE_CHECKING:
    from torch import Tensor

TextsFile = Annotated[
    Path,
    Argument(
        metavar="FILE",
        help="The texts: a file with one per line, JSON Lines or a JSON list of strings or of objects with 'text', "
        "or a CSV, TSV or Parquet table with a column 'text'. - is standard input.",
    ),
]
BatchSize = Annotated[int, Option(help="Maximum number of texts in a batch.")]
Instruction = Annotated[str | None, Option(help="Instruction for a reranker, in place of its default one.")]
PromptName = Annotated[str | None, Option(help="Name of one of an embedding model's own prompts, such as query.")]
Dimensions = Annotated[int | None, Option(help="Truncate embeddings to this many dimensions.")]


@loads()
def embed(
    model: Model,
    file: TextsFile,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Write the embeddings to this .npy file instead.")
    ] = None,
    prompt_name: PromptName = None,
    prompt: Annotated[str | None, Option(help="Prefix to add to each text.")] = None,
    dimensions: Dimensions = None,
    batch_size: BatchSize = 32,
    columns: Column = None,
    format: Format = None,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Compute an embedding for each text in a file.

    It prints one line of JSON per text, in the file's order."""
    from refzoo.data.vector_files import npy_target, write_rows

    from .text_jobs import TextFile, numbers

    target = None if output is None else npy_target(output)
    texts = TextFile(file, ("text",), pairs_in(columns), format, keeps_places=target is not None)
    loaded = load_as(refzoo.EmbeddingModel, model, options)
    prompt = loaded.chosen_prompt(prompt_name, prompt)
    run = partial(loaded.embed, prompt=prompt, dimensions=dimensions, batch_size=batch_size)
    no_vectors = run([])  # This checks the options, so that no line is blamed for them.
    windows = texts.windows(loaded.activity, partial(loaded.input_ids, prompt=prompt), run)
    if target is None:
        texts.print(windows, lambda vector: {"embedding": numbers(vector)}, as_json)
        return
    shape = [write_rows(target, no_vectors, (vectors for _, vectors in windows)), no_vectors.shape[1]]
    show(as_json, {"path": target, "shape": shape}, f"wrote {target} {shape}")


@loads()
def rerank(
    model: Model,
    query: Annotated[str, Argument(help="The search query.")],
    file: TextsFile,
    instruction: Instruction = None,
    batch_size: BatchSize = 32,
    columns: Column = None,
    format: Format = None,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Score documents by their relevance to a query.

    It prints one line of JSON per document, in the file's order. The column may be 'text' or 'document'."""
    from .text_jobs import TextFile, numbers

    def describe(logits: "Tensor") -> dict[str, object]:
        score, _ = numbers(logits.double().softmax(-1))
        (difference,) = numbers(logits[:1] - logits[1:])
        return {"score": score, "logit_difference": difference}

    texts = TextFile(file, ("text", "document"), pairs_in(columns), format)
    loaded = load_as(refzoo.RerankModel, model, options)
    run = partial(loaded.answer_logits, query, instruction=instruction, batch_size=batch_size)
    run([])  # This checks the query and the options, so that no line is blamed for them.
    check = partial(loaded.input_ids, query, instruction=instruction)
    texts.print(texts.windows(loaded.activity, check, run), describe, as_json)


@loads()
def classify(
    model: Model,
    file: TextsFile,
    batch_size: BatchSize = 32,
    columns: Column = None,
    format: Format = None,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Classify each text in a file.

    It prints one line of JSON per text, with the probability of each label, in the file's order."""
    from .text_jobs import TextFile, numbers

    def describe(logits: "Tensor") -> dict[str, object]:
        """Only labels that exclude each other have a winner, and a regression has no probabilities."""
        result: dict[str, object] = {}
        if loaded.config.activation == "softmax":
            result["label"] = labels[int(logits.argmax())]
        if loaded.config.activation != "none":
            result["probabilities"] = dict(zip(labels, numbers(loaded.probabilities(logits)), strict=True))
        result["logits"] = dict(zip(labels, numbers(logits), strict=True))
        return result

    texts = TextFile(file, ("text",), pairs_in(columns), format)
    loaded = load_as(refzoo.ClassifierModel, model, options)
    labels = loaded.labels
    if len(set(labels)) < len(labels):  # JSON's keys must differ.
        labels = [f"{index}: {label}" for index, label in enumerate(labels)]
    run = partial(loaded.logits, batch_size=batch_size)
    run([])  # This checks the options, so that no line is blamed for them.
    texts.print(texts.windows(loaded.activity, loaded.input_ids, run), describe, as_json)
