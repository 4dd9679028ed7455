"""What `embed`, `rerank` and `classify` give for vectors that keep their length, a model that is sure, and a table."""

import json

import datasets
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import refzoo
from helpers import TEXTS, close
from refzoo import plots
from refzoo.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")
QUERY = "What is it?"


@pytest.mark.parametrize("name", ["folder", "file.gguf"])
@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_an_embedder_that_does_not_normalise_gives_the_pooled_vector(similarity, name, tmp_path):
    made = tiny_model("embedder", normalises=False, similarity=similarity)
    model = refzoo.load(made.save(tmp_path / name))
    assert model.config == made.config
    pooled = torch.stack([seen["pool"] for seen in model.activations(TEXTS, "pool")])
    close(model.embed(TEXTS), pooled)
    close(model.embed(TEXTS, dimensions=32), pooled[:, :32])


def test_the_golden_of_such_an_embedder_has_what_embed_gives(tmp_path):
    folder = tiny_model("embedder", normalises=False).save(tmp_path / "model")
    golden = refzoo.golden(folder, tmp_path / "golden", prompt=TEXTS[0], dimensions=32)
    close(load_file(golden)["shortened"], refzoo.load(folder).embed(TEXTS[0])[:32])
    refzoo.assert_matches(golden, load_file(golden))


@torch.no_grad()
def sure(model, inputs, lead):
    """Moves the head so that its first row leads by about `lead` for each of the inputs."""
    states = torch.stack([seen["pool"] for seen in model.activations(inputs, "pool")])
    wanted = torch.zeros(len(inputs), len(model.module.score.weight))
    wanted[:, 0] = lead + torch.tensor([0.5, 0.0, 1.0])
    model.module.score.weight.copy_((states.pinverse() @ wanted).T)
    return model


def test_a_reranker_that_is_sure_keeps_its_order(tmp_path, cli):
    model = sure(tiny_model("reranker"), [(QUERY, text) for text in TEXTS], 25)
    first, second, third = model.rerank(QUERY, TEXTS).tolist()
    assert second < first < third < 1
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    printed = cli("rerank", model.save(tmp_path / "sure.gguf"), QUERY, tmp_path / "texts.txt").out
    first, second, third = (json.loads(line)["score"] for line in printed.splitlines())
    assert second < first < third < 1


def test_scores_that_even_float64_cannot_tell_apart_are_refused():
    model = sure(tiny_model("reranker"), [(QUERY, text) for text in TEXTS], 50)
    assert model.rerank(QUERY, TEXTS[0]) == 1
    with pytest.raises(refzoo.RefzooError, match="answer_logits"):
        model.rerank(QUERY, TEXTS)


@pytest.mark.parametrize("labels", [("relevant",), ("spam", "ham")])
def test_a_classifier_that_is_sure_keeps_its_order(labels):
    first, second, third = sure(tiny_model("classifier", labels=labels), TEXTS, 25).classify(TEXTS)[:, 0].tolist()
    assert second < first < third < 1


@pytest.mark.parametrize(
    ("head", "call"),
    [
        ("embedder", lambda model, texts: model.embed(texts)),
        ("reranker", lambda model, texts: model.rerank(QUERY, texts)),
        ("classifier", lambda model, texts: model.classify(texts)),
    ],
)
def test_a_table_is_refused_and_its_column_is_run(head, call):
    model = tiny_model(head)
    columns = {"text": TEXTS}
    for table in (columns, pd.DataFrame(columns, index=[7, 3, 5]), datasets.Dataset.from_dict(columns)):
        with pytest.raises(refzoo.RefzooError, match="pass one column"):
            call(model, table)
        close(call(model, table["text"]), call(model, TEXTS), 0)


def test_a_table_is_not_plotted():
    with pytest.raises(refzoo.RefzooError, match="pass one column"):
        plots.similarity(tiny_model("embedder"), pd.DataFrame({"text": TEXTS}))


@pytest.mark.parametrize(
    ("head", "draw"),
    [
        ("embedder", lambda model, texts: plots.similarity(model, TEXTS, texts)),
        ("reranker", lambda model, texts: plots.ranking(model, QUERY, texts)),
        ("classifier", lambda model, texts: plots.class_probabilities(model, texts)),
    ],
)
def test_one_text_is_plotted_as_a_list_of_one(head, draw):
    model = tiny_model(head)
    alone, listed = (draw(model, texts) for texts in (TEXTS[0], TEXTS[:1]))
    assert len(alone.get_yticklabels()) == 1
    assert [text.get_text() for text in alone.texts] == [text.get_text() for text in listed.texts] != []
