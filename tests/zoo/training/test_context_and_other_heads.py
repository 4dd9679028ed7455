"""`context` in training, and embedders and rerankers where a language model is meant."""

import json
import warnings

import pytest
import torch

import refzoo
from helpers import outputs
from refzoo import RefzooError
from refzoo.ops import RopeConfig
from refzoo.ops.rope import LongRope
from refzoo.tiny_models import tiny_model
from training_data import DECISIONS, write_lines

ROWS = [{"text": "It is what you have."}, {"text": "And this is the rest."}]
LONG = "It is what you have, 12345. " * 12
AS_LANGUAGE_MODEL = "is used here as a language model"

pytestmark = pytest.mark.filterwarnings("ignore:no other runtime", "ignore:.*ends at its bound")


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    pairs = tiny_model("llama").config.head_dim // 2
    factors = LongRope(short_factors=(1.0,) * pairs, long_factors=(4.0,) * pairs, original_context=32)
    model = tiny_model("llama", rope=RopeConfig(longrope=factors), max_position_embeddings=512)
    return model.save(tmp_path_factory.mktemp("longrope") / "base")


@pytest.mark.parametrize("task", ["text", "decision", "classification"])
def test_long_rows_advise_a_context_and_train_with_it(longrope, tmp_path, cli, task):
    rows = [{"text": LONG + label} | ({} if task == "text" else {"label": label}) for label in "ab"]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    out = tmp_path / "out"
    command = ["finetune", longrope, data, "-o", out, "--task", task, "--method", "full", "--epochs", 1, "--json"]
    command += ["--question", "Which?"] if task == "decision" else []
    assert "(--context) of up to 512" in cli(*command).err
    run = cli(*command, "--context", 400)
    assert json.loads(run.out)["export"]["largest_probability_change"] < 1e-5
    assert "ran with LongRoPE's long factors" in run.err
    assert "(--context)" in cli("evaluate", out, data).err
    assert cli("evaluate", out, data, "--context", 400).status == 0
    assert cli("drift", out, out, data, "--context", 400).status == 0
    if task == "decision":
        held_out = write_lines(data, [{"text": LONG, "label": "a"}])
        assert cli("calibrate", out, held_out, "-o", tmp_path / "calibrated", "--context", 400).status == 0


@pytest.mark.parametrize("architecture", ["embedder", "reranker"])
def test_a_heads_folder_is_measured_and_trained_as_its_language_model(tiny, tmp_path, architecture):
    folder = tiny(architecture)
    text = refzoo.load(folder, task="text")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{AS_LANGUAGE_MODEL}")
        figures = refzoo.evaluate(folder, ROWS, task="text")
        said = refzoo.finetune(folder, ROWS, tmp_path / "said", "full", "text", epochs=1)
    with pytest.warns(UserWarning, match=AS_LANGUAGE_MODEL):
        assert refzoo.evaluate(folder, ROWS) == figures == refzoo.evaluate(text, ROWS)
    with pytest.warns(UserWarning, match=AS_LANGUAGE_MODEL):
        assert refzoo.drift(folder, text, ROWS).largest_probability_change == 0
    with pytest.warns(UserWarning, match=AS_LANGUAGE_MODEL):
        unsaid = refzoo.finetune(folder, ROWS, tmp_path / "unsaid", "full", epochs=1)
    assert torch.equal(outputs(refzoo.load(said.output)), outputs(refzoo.load(unsaid.output)))
    with pytest.warns(UserWarning, match=AS_LANGUAGE_MODEL):
        assert refzoo.finetune(folder, DECISIONS, tmp_path / "decider", "head", "decision", epochs=1).task == "decision"


@pytest.mark.parametrize("architecture", ["embedder", "reranker"])
def test_a_loop_of_ones_own_may_pass_the_heads_module(tiny, architecture):
    def gradient(model):
        task = refzoo.training_task(model)
        task.loss(model.module, task.batch(task.read(ROWS))).backward()
        return model.module.model.embed_tokens.weight.grad

    with pytest.warns(UserWarning, match=AS_LANGUAGE_MODEL):
        ours = gradient(refzoo.load(tiny(architecture)))
    assert torch.equal(ours, gradient(refzoo.load(tiny(architecture), task="text")))


@pytest.mark.filterwarnings(f"ignore:.*{AS_LANGUAGE_MODEL}")
@pytest.mark.parametrize("architecture", ["embedder", "reranker"])
def test_a_heads_gguf_is_refused_by_name(tiny, tmp_path, architecture):
    file = tiny(architecture, "q8_0")
    with pytest.raises(RefzooError, match=r"is for the task .* and it has no language model"):
        refzoo.evaluate(file, ROWS)
    with pytest.raises(RefzooError, match="--task classification"):
        refzoo.finetune(file, ROWS, tmp_path / "out")
