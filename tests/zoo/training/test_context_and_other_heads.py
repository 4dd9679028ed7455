"""`context` in training, and embedders and rerankers where a language model is meant."""

import json

import pytest

import refzoo
from refzoo import RefzooError
from refzoo.ops import RopeConfig
from refzoo.ops.rope import LongRope
from refzoo.tiny_models import tiny_model
from training_data import write_lines

ROWS = [{"text": "It is what you have."}, {"text": "And this is the rest."}]
LONG = "It is what you have, 12345. " * 12


pytestmark = pytest.mark.filterwarnings("ignore:no other runtime", "ignore:.*may do harm")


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
    assert cli("evaluate", out, data).status == 0
    assert cli("drift", out, out, data, "--context", 400).status == 0
    if task == "decision":
        held_out = write_lines(data, [{"text": LONG, "label": "a"}])
        assert cli("calibrate", out, held_out, "-o", tmp_path / "calibrated", "--context", 400).status == 0


@pytest.mark.parametrize("architecture", ["embedder", "reranker"])
def test_a_heads_folder_is_a_language_model_only_with_the_task_text(tiny, tmp_path, architecture):
    folder = tiny(architecture)
    with pytest.raises(RefzooError, match="does not train or measure; --task text"):
        refzoo.evaluate(folder, ROWS)
    with pytest.raises(RefzooError, match="--task classification"):
        refzoo.finetune(folder, ROWS, tmp_path / "out")
    assert refzoo.evaluate(folder, ROWS, task="text") == refzoo.evaluate(refzoo.load(folder, task="text"), ROWS)
    tuned = refzoo.finetune(folder, ROWS, tmp_path / "out", "full", "text", epochs=1)
    assert refzoo.load(tuned.output).task == "text"
