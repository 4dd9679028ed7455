"""Results in a notebook: users' text stays text, and plots draw the model's own numbers."""

import json

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from safetensors.torch import load_file

import refzoo
from helpers import noise
from refzoo import plots
from refzoo.speech.transcript import Chunk
from refzoo.tiny_models import tiny_model

matplotlib.use("Agg")
HOSTILE = '"><script>$\\frac$'


@pytest.mark.filterwarnings("ignore:.*may do harm")
def test_users_text_is_escaped_and_reprs_are_short(tmp_path):
    model = tiny_model("decision2")
    model.metadata["name"] = HOSTILE
    choice = {"type": "choice", "instructions": "?", "criteria": {HOSTILE: None, "b": None}}
    questions = {
        HOSTILE: choice,
        "s": {"type": "score", "instructions": "?", "criteria": [HOSTILE, "b"]},
        "bad": {"type": HOSTILE},
    }
    golden = refzoo.golden(model, tmp_path / "golden", request={"state": "s", "questions": {"q": choice}})
    (tmp_path / HOSTILE).write_text(json.dumps({"state": "s", "questions": {"q": choice | {"label": "b"}}}))
    results = [
        model,
        refzoo.inspect(model.save(tmp_path / "m.gguf"), metadata=True, tensors=True),
        model.system_one("s", questions),
        refzoo.Generation(HOSTILE * 99, [1], [2], "end_token", [HOSTILE]),
        refzoo.Transcript(HOSTILE * 99, [], [Chunk(0, 1, HOSTILE, [], "context")], "en", []),
        refzoo.compare(golden, load_file(golden) | {HOSTILE: np.ones(1)}, model),
        refzoo.calibrate(model, tmp_path / HOSTILE, tmp_path / f"{HOSTILE}.gguf"),
    ]
    for result in results:
        assert ("<script" in result._repr_html_(), "&lt;script&gt;" in result._repr_html_()) == (False, True)
        assert len(repr(result)) < 200
        if isinstance(result, dict):
            assert json.loads(json.dumps(result)) == result


@pytest.mark.filterwarnings("ignore:.*token limit", "ignore:Glyph")
def test_plots_draw_the_models_numbers_on_the_given_axes(tiny):
    def drawn(plot, *arguments, **options):
        ax = pyplot.subplots()[1]
        assert plot(*arguments, **options, ax=ax) is ax
        ax.figure.canvas.draw()
        pyplot.close(ax.figure)
        return ax

    text, decider, speech = (refzoo.load(tiny(name)) for name in ("qwen3", "decision2", "cohere_asr"))
    assert np.allclose(drawn(plots.attention, text, HOSTILE, 1, 3).images[0].get_array().sum(1), 1)
    assert np.allclose(
        drawn(plots.logit_lens, text, "It is").images[0].get_array()[-1], text.logits("It is").softmax(-1).amax(-1)
    )
    question = {"type": "choice", "instructions": "?", "criteria": {HOSTILE: None, "b": None, "c": None}}
    log_p = np.log(list(decider.system_one("s", {"q": question})["answers"]["q"]["probabilities"].values()))
    assert np.allclose(
        drawn(plots.decision_terms, decider, "s", question).lines[0].get_xdata(), log_p - log_p.mean(), atol=1e-5
    )
    assert drawn(plots.log_mel, speech, noise(8000)).images[0].get_array().shape == (128, 50)
    assert drawn(plots.cross_attention, speech, noise(8000), max_new_tokens=5).images[0].get_array().shape == (5, 7)
    errors = drawn(plots.quantisation_error, tiny("llama", "q8_0"), tiny("llama")).lines[0].get_xdata()
    assert np.allclose(errors, (2.3 / 127) ** 2 / 12, rtol=0.2)  # a uniform error, on blocks that peak near 2.3 σ


def test_a_heads_own_texts_are_escaped():
    heads = {
        "embedder": {"prompts": {HOSTILE: f"{HOSTILE}\n"}},
        "reranker": {"template": HOSTILE + "{query}{document}", "instruction": HOSTILE},
        "classifier": {"labels": (HOSTILE, HOSTILE * 99)},
    }
    for name, texts in heads.items():
        model = tiny_model(name, **texts)
        assert "<script" not in model._repr_html_()
        assert model._repr_html_().count("&lt;script&gt;") >= 2
        assert f"{name} on qwen3" in repr(model)
        assert len(repr(model)) < 200


def test_plots_of_heads_and_experts():
    def drawn(plot, *arguments):
        ax = plot(*arguments)
        ax.figure.canvas.draw()
        pyplot.close(ax.figure)
        return ax

    texts = [HOSTILE, "It is", "what you have"]
    embedder, reranker, classifier, sparse = map(tiny_model, ("embedder", "reranker", "classifier", "qwen3_moe"))
    cosines = drawn(plots.similarity, embedder, texts, ["What?"], "query").images[0].get_array()
    assert np.allclose(cosines, embedder.embed(["What?"], "query") @ embedder.embed(texts).T)
    assert np.allclose(
        drawn(plots.class_probabilities, classifier, texts).images[0].get_array(), classifier.classify(texts)
    )
    ax = drawn(plots.ranking, reranker, "What?", texts)
    scores, order = reranker.rerank("What?", texts).sort(descending=True)
    assert np.allclose([bar.get_width() for bar in ax.patches], scores)
    assert [int(label.get_text()[0]) for label in ax.get_yticklabels()] == order.tolist()
    assert drawn(plots.attention, embedder, "It").get_xticklabels()[-1].get_text() == "<|endoftext|>"
    assert drawn(plots.attention, reranker, [1, 2, 3]).images[0].get_array().shape == (3, 3)
    with refzoo.capture(sparse.module, "model.layers.1.mlp.gate") as seen:
        ax = drawn(plots.chosen_experts, sparse, "It is")
    best = seen["model.layers.1.mlp.gate"][0][0].argmax(-1)
    assert [int(cell.get_text().split()[0]) for cell in ax.texts if cell.get_position()[1] == 1] == best.tolist()
    with pytest.raises(refzoo.RefzooError, match="a model with experts"):
        plots.chosen_experts(classifier, "It")


def test_a_repr_spells_out_control_characters(tiny):
    text = "\x1b[2J\n\x9b"
    question = {"type": "choice", "instructions": "Which?", "criteria": {f"a{text}": None, f"b{text}": None}}
    response = refzoo.load(tiny("decision2")).system_one("It is", {text: question})
    summary = refzoo.inspect(tiny("qwen3"))
    summary["architecture"] = text
    for result in (response, summary):
        assert repr(result).isprintable()
        assert r"\x1b[2J\n\x9b" in repr(result)
