"""Pictures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

import numpy as np
import torch

from refzoo.loaders.containers.sources import Source, open_source
from refzoo.loaders.opening import read_checkpoint
from refzoo.loaders.weights import plan
from refzoo.models.conformer import SUBSAMPLING
from refzoo.ops import Experts
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import require
from refzoo.ops.log_mel import HOP, SAMPLE_RATE

from .arguments import require_count
from .decision.answering import DecisionModel
from .decision.explaining import logit_terms
from .decision.questions import Payload, parse_question
from .drawing import ROW, as_array, axes_or_new, label_ticks, legend_beside, write_in_cell
from .goldens.runs import split_key
from .layer_plots import decay, expert_load, patching
from .model import AnyModel
from .pooled_plots import class_probabilities, ranking, similarity
from .probing import attention_of, eager_model, of_head, reading, recording
from .records import read_records
from .speech.audio import Audio, read_chunk
from .speech.transcribing import SpeechModel
from .text.language import LanguageModel, Prompt

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "attention",
    "calibration",
    "chosen_experts",
    "class_probabilities",
    "cross_attention",
    "decay",
    "decision_terms",
    "errors",
    "expert_load",
    "log_mel",
    "logit_lens",
    "patching",
    "quantisation_error",
    "ranking",
    "similarity",
    "training_curve",
]

# The plots of files and comparisons have only names to go by.
LAYER_IN_NAME = re.compile(r"(?:(?P<half>enc|dec)oder\.|model\.)layers\.(?P<number>\d+)")
AROUND_ROLE = re.compile(r"^model\.|layers\.\d+\.|\.weight$")
LAYER_TICKS = 16
EXPERTS_WRITTEN = 3  # in a cell
TERM_LABELS = {"mlp": "MLP", "bias": "score bias"}


class TranscriptOptions(TypedDict, total=False):
    """What `cross_attention` passes on to `transcribe`."""

    language: str
    punctuation: bool
    max_new_tokens: int | None
    dither: bool


def attention(
    model: AnyModel,
    prompt: Prompt | Mapping[str, object],
    layer: int = 0,
    head: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Which tokens each token looks at. For a decision, `prompt` is a request with one question.

    A decision's picture has only the tokens that its head reads, each option's last and the query.
    """
    read = reading(model, prompt)
    tokens = read.tokens
    watched = attention_of(read.backbone, layer)
    with recording(read.backbone, [watched.probs]) as calls:
        read.run()
    probs, which = of_head(watched.own(calls)[0], head)

    queries = read.read_rows or dict(enumerate(tokens))
    future = np.triu(np.ones(probs.shape, bool), 1)
    shown = np.ma.masked_array(as_array(probs), future)[list(queries)]

    ax = axes_or_new(ax, 2.8 + ROW * len(tokens), 1.7 + ROW * len(queries) + bool(read.read_rows))
    if read.read_rows:
        image = ax.imshow(shown, cmap="Blues", vmin=0, aspect="auto")
    else:
        image = ax.imshow(shown, cmap="Blues", vmin=0, vmax=1)
    label_ticks(ax.xaxis, tokens, rotation=90, size=min(10, 800 / len(tokens)))
    label_ticks(ax.yaxis, list(queries.values()))
    ax.figure.colorbar(image, ax=ax, label="probability", shrink=0.8)
    ax.set(title=f"Layer {watched.layer}, {which}", xlabel="key", ylabel="query")
    return ax


@torch.no_grad()
def logit_lens(model: AnyModel, prompt: Prompt, every: int = 1, ax: Axes | None = None) -> Axes:
    """The token that each layer's output would predict, read through the final norm and the head."""
    model = eager_model(model, LanguageModel)
    every = require_count("every", every)
    ids = model.prompt_ids(prompt)
    backbone = model.module.model
    with recording(model.module, backbone.layers) as streams:
        model.module(torch.tensor([ids], device=model.device))
    last = len(backbone.layers) - 1
    layers = range(last % every, last + 1, every)  # The last layer is always among them.
    guesses = []
    for layer in layers:
        logits = run_where_it_lies(model.module.lm_head, run_where_it_lies(backbone.norm, streams[layer]))
        require(logits.isfinite().all(), f"the logits are not finite after layer {layer}")
        guesses.append(logits.float().softmax(-1).max(-1))

    ax = axes_or_new(ax, 2 + 0.85 * len(ids), 1.3 + ROW * len(layers))
    shades = [as_array(guess.values) for guess in guesses]
    image = ax.imshow(shades, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    for row, guess in enumerate(guesses):
        for column, token in enumerate(guess.indices.tolist()):
            (text,) = model.tokenizer.pieces([token])
            write_in_cell(ax, column, row, text, shades[row][column])
    label_ticks(ax.xaxis, model.tokenizer.pieces(ids))
    label_ticks(ax.yaxis, [str(layer) for layer in layers])
    ax.figure.colorbar(image, ax=ax, label="probability", shrink=0.8)
    ax.set(title="Each layer's guess at the next token", xlabel="token", ylabel="layer")
    return ax


def chosen_experts(model: AnyModel, prompt: Prompt, every: int = 1, ax: Axes | None = None) -> Axes:
    """Each token's first few experts in each layer that has some, the likeliest first, shaded by that one's weight."""
    read = reading(model, prompt)
    every = require_count("every", every)
    blocks = enumerate(read.backbone.layers)
    sparse = [(layer, part) for layer, block in blocks for part in block.modules() if isinstance(part, Experts)]
    require(sparse, "this plot needs a model with experts")
    with (
        recording(read.backbone, [part.chosen for _, part in sparse]) as choices,
        recording(read.backbone, [part.chosen_weights for _, part in sparse]) as weights,
    ):
        read.run()
    layers = [str(layer) for layer, _ in sparse[::every]]
    shades = [as_array(in_layer[:, 0]) for in_layer in weights[::every]]

    ax = axes_or_new(ax, 2 + 0.85 * len(read.tokens), 1.3 + ROW * len(layers))
    image = ax.imshow(shades, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    for row, in_layer in enumerate(choices[::every]):
        for column, experts in enumerate(in_layer[:, :EXPERTS_WRITTEN].tolist()):
            write_in_cell(ax, column, row, " ".join(map(str, experts)), shades[row][column])
    label_ticks(ax.xaxis, read.tokens)
    label_ticks(ax.yaxis, layers)
    ax.figure.colorbar(image, ax=ax, label="first's weight")
    used = choices[0].shape[-1]
    which = f", the first {EXPERTS_WRITTEN} of {used}" if used > EXPERTS_WRITTEN else ""
    ax.set(title=f"Each token's experts{which}", xlabel="token", ylabel="layer")
    return ax


def decision_terms(model: AnyModel, state: Payload, question: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """The terms of each option's logit as it is answered, less their means, which the softmax ignores."""
    model = eager_model(model, DecisionModel)
    (row,) = model.rows(state, {"question": question}).values()
    parsed = parse_question(question, model.config.max_options)
    terms = {name: as_array(values) for name, values in logit_terms(model.module, parsed, row).items()}
    terms = {name: values - values.mean() for name, values in terms.items() if name != "bias" or values.any()}
    keys = list(parsed.options)

    ax = axes_or_new(ax, height=1.5 + len(terms) * ROW * len(keys))
    places = np.arange(len(keys))
    thickness = 0.8 / len(terms)
    for number, (name, values) in enumerate(terms.items()):
        offset = (number + 0.5) * thickness - 0.4
        ax.barh(places + offset, values, thickness, label=TERM_LABELS.get(name, name))
    ax.plot(sum(terms.values()), places, "kD", label="sum")
    ax.axvline(0, color="grey", linewidth=0.8)
    label_ticks(ax.yaxis, keys)
    ax.yaxis.set_inverted(True)
    ax.set(title="The terms of each option's logit", xlabel="logit, less the mean of the options")
    ax.legend()
    return ax


def log_mel(model: AnyModel, audio: Audio, ax: Axes | None = None) -> Axes:
    """The features that the encoder is given."""
    model = eager_model(model, SpeechModel)
    require(model.config.encoder, "this plot needs the whole model; load it without encoder=False")
    samples = torch.from_numpy(read_chunk(audio))
    features = model.module.front_end(samples[None])[0, :-1]  # The last frame is padding.
    frames, mels = features.shape

    ax = axes_or_new(ax, 9, 2.8)
    extent = (0, frames * HOP / SAMPLE_RATE, 0, mels)
    ax.imshow(as_array(features.T), cmap="magma", origin="lower", aspect="auto", extent=extent)
    ax.set(title="Normalised log-mel", xlabel="seconds", ylabel="mel bin")
    return ax


def cross_attention(
    model: AnyModel,
    audio: Audio,
    layer: int = -1,
    head: int | None = None,
    ax: Axes | None = None,
    **options: Unpack[TranscriptOptions],
) -> Axes:
    """Where in the clip the decoder looks as it chooses each token. Its time axis is that of `log_mel`."""
    model = eager_model(model, SpeechModel)
    samples = read_chunk(audio)
    watched = attention_of(model.module.model.decoder, layer, cross=True)
    with recording(model.module, [watched.probs]) as calls:
        ids = model.transcribe(samples, **options).token_ids
    # The last query of each pass chooses one token.
    choosing = [call[:, -1] for call in watched.own(calls)[: len(ids)]]
    probs, which = of_head(torch.stack(choosing, 1), head)
    states = probs.shape[1]

    ax = axes_or_new(ax, 9, 1.2 + 0.17 * len(ids))
    extent = (0, states * SUBSAMPLING * HOP / SAMPLE_RATE, len(ids) - 0.5, -0.5)
    darkest = max(float(probs.max()), 4 / states)  # Attention that is spread evenly then looks faint.
    shades = as_array(probs)
    image = ax.imshow(shades, cmap="Blues", aspect="auto", extent=extent, vmin=0, vmax=darkest, interpolation="none")
    ax.figure.colorbar(image, ax=ax, label="probability", location="top", shrink=0.4, aspect=30)
    label_ticks(ax.yaxis, model.tokenizer.pieces(ids), size=8)
    ax.set(title=f"Cross-attention, layer {watched.layer}, {which}", xlabel="seconds")
    ax.set_xlim(0, len(samples) / SAMPLE_RATE)
    return ax


def errors(comparison: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """A comparison's errors and limits, layer by layer through its first failing pass, or else its first."""
    require(comparison.get("tensors"), "this plot needs a comparison that has tensors")
    failure = comparison["first_failure"]
    shown_pass = split_key(failure or comparison["tensors"][0]["name"])[0]
    lines = [line for line in comparison["tensors"] if split_key(line["name"])[0] == shown_pass]
    limits = [line["limit"] for line in lines]
    passed = np.array([line["passed"] for line in lines])
    # A tensor of the wrong shape has no error, and a logarithmic axis has no place for 0.
    measured = [1.0 if line["error"] is None else line["error"] for line in lines]
    values = np.clip(measured, min(limits) / 1e3, 1e3)

    ax = axes_or_new(ax, 9)
    places = np.arange(len(lines))
    ax.semilogy(places, limits, "_", color="grey", label="limit")
    ax.semilogy(places[passed], values[passed], ".", label="within it")
    if not passed.all():
        ax.semilogy(places[~passed], values[~passed], "o", color="tab:red", label="wrong")
    _mark_layers(ax, [line["name"] for line in lines])
    title = f"First wrong at {failure}" if failure else "Every tensor is within its limit"
    ax.set(title=title, xlabel="layer; its tensors in execution order", ylabel="squared error, relative")
    legend_beside(ax)
    return ax


def _mark_layers(ax: Axes, names: Sequence[str]) -> None:
    """Puts a tick at the first tensor of each layer, or of every few."""
    starts: dict[str, int] = {}
    for place, name in enumerate(names):
        found = LAYER_IN_NAME.search(name)
        if found:
            label = f"{found['half']} {found['number']}" if found["half"] else found["number"]
            starts.setdefault(label, place)
    labels = list(starts)[:: 1 + len(starts) // LAYER_TICKS]
    ax.set_xticks([starts[label] for label in labels], labels)


class _MatrixError(NamedTuple):
    role: str  # the weight's name without its layer
    kind: str
    error: float


def quantisation_error(source: Source, original: Source, ax: Axes | None = None) -> Axes:
    """Σ(a − b)² / Σb² of each layer's matrices in `source`, against the `original` weights, by role and block type."""
    matrices = [matrix for matrix in _matrix_errors(source, original) if matrix.error]
    require(matrices, "the two have the same weights")
    roles = list(dict.fromkeys(matrix.role for matrix in matrices))
    by_kind: dict[str, list[_MatrixError]] = defaultdict(list)
    for matrix in matrices:
        by_kind[matrix.kind].append(matrix)

    ax = axes_or_new(ax, 8, 1.4 + 1.2 * ROW * len(roles))
    for kind, group in by_kind.items():
        rows = [roles.index(matrix.role) for matrix in group]
        ax.semilogx([matrix.error for matrix in group], rows, "o", alpha=0.5, label=kind)
    ax.set_yticks(range(len(roles)), roles)
    ax.yaxis.set_inverted(True)
    ax.set(title="Quantisation error, one point for each tensor", xlabel="squared error, relative")
    legend_beside(ax)
    return ax


def _matrix_errors(source: Source, original: Source) -> Iterator[_MatrixError]:
    rounded = plan(read_checkpoint(open_source(source))).merged()
    originals = plan(read_checkpoint(open_source(original))).merged()
    for name, tensor in rounded.items():
        is_alike = name in originals and originals[name].shape == tensor.shape
        require(is_alike, f"{original}: it is another model; {name} differs")
        if len(tensor.shape) > 1:
            exact = originals[name].read()
            error = (tensor.read() - exact).square().sum() / exact.square().sum()
            yield _MatrixError(AROUND_ROLE.sub("", name), tensor.kind, float(error))


def training_curve(result: Mapping[str, Any] | Source, ax: Axes | None = None) -> Axes:
    """The loss of each step, each epoch and each validation, from `finetune`'s result or its log file."""
    if isinstance(result, Mapping):
        require("log_file" in result, "this plot needs the result of finetune, or its log")
        path = Path(result["log_file"])
    else:
        path = Path(result)
    log = [line for _, line in read_records(path).records if isinstance(line, dict) and "loss" in line]
    require(log, f"{path}: this is not a training log")
    steps = np.array([line["step"] for line in log])
    epochs = np.array([line["epoch"] for line in log])
    losses = np.array([line["loss"] for line in log])
    middles = [steps[epochs == epoch].mean() for epoch in np.unique(epochs)]
    means = [losses[epochs == epoch].mean() for epoch in np.unique(epochs)]

    ax = axes_or_new(ax)
    ax.plot(steps, losses, alpha=0.3, linewidth=0.8, label="step")
    ax.plot(middles, means, "o-", color="tab:blue", markersize=3, label="epoch")
    validated = {line["step"]: line["eval_loss"] for line in log if "eval_loss" in line}
    if validated:
        best = min(validated, key=validated.__getitem__)
        ax.plot(list(validated), list(validated.values()), "o-", color="tab:orange", markersize=3, label="validation")
        ax.plot(best, validated[best], "*", color="tab:red", markersize=12, label="exported")
    ax.set(title="Training loss", xlabel="step", ylabel="loss")
    ax.legend()
    return ax


def calibration(evaluation: Mapping[str, Any], label: str = "", ax: Axes | None = None) -> Axes:
    """Accuracy against the top probability, from `evaluate`. A point's area is its number of questions."""
    require("reliability" in evaluation, "this plot needs the evaluation of a decision model")
    bins = evaluation["reliability"]
    probabilities = [held["probability"] for held in bins]
    accuracies = [held["accuracy"] for held in bins]
    counts = np.array([held["questions"] for held in bins])

    ax = axes_or_new(ax, 5, 4.5)
    ax.axline((0, 0), (1, 1), color="grey", linewidth=0.8, linestyle="--")
    label = f"{label} (calibration error {evaluation['calibration_error']:.3f})".strip()
    ax.scatter(probabilities, accuracies, 10 + 300 * counts / counts.sum(), alpha=0.6, label=label)
    ax.set(title="Calibration", xlabel="top probability", ylabel="accuracy", xlim=(0, 1.05), ylim=(-0.05, 1.05))
    legend = ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), fontsize="small", markerscale=0.5)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax
