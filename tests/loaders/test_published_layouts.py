"""The keys and tensor names that published files have, and what plays no part in a result."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

import refzoo
from helpers import FIXTURES, TEXTS, close, edit_gguf, edit_json, edit_safetensors, needs_fixtures, outputs
from refzoo.loaders.families import FAMILIES
from refzoo.ops import LongRope, RopeConfig, Yarn
from refzoo.tiny_models import tiny_model

LAYOUTS = FIXTURES / "real-layouts"
pytestmark = pytest.mark.filterwarnings("ignore")


@needs_fixtures
@pytest.mark.parametrize("name", ["gguf-qwen3-coder-30b", "gguf-qwen35-fuse-qkv", "folder-qwen3.5-nested-visual"])
def test_a_published_layout_gives_transformers_logits(name):
    expected = load_file(LAYOUTS / name / "expected.safetensors")
    (source,) = (LAYOUTS / name).glob("model*")
    logits = refzoo.load(source).logits(expected["ids"].flatten().tolist())
    close(logits, expected["logits"].view_as(logits), 1e-4)


@needs_fixtures
def test_an_embedder_that_is_trained_on_the_end_of_turn_pools_there(tmp_path):
    model = refzoo.load(LAYOUTS / "gguf-f2llm-im-end/model.gguf")
    for opened in (model, refzoo.load(model.save(tmp_path / "copy"))):
        assert opened.input_ids("It is")[-1] == model.tokenizer.token_id("<|im_end|>")


@needs_fixtures
def test_a_reranker_with_one_token_scores_its_logit(tmp_path):
    folder = LAYOUTS / "folder-reranker-one-token/model"
    model = refzoo.load(folder)
    row = "<|im_start|>query\nWhat?<|im_end|>\n<|im_start|>document\nIt is<|im_end|>\n"
    expected = refzoo.load(folder, task="text").logits(row)[-1, 5].double().sigmoid()
    for opened in (model, *(refzoo.load(model.save(tmp_path / name)) for name in ("copy", "copy.gguf"))):
        close(opened.rerank("What?", "It is"), expected)


@needs_fixtures
@pytest.mark.parametrize("task", [None, "text", "embedding"])
def test_decision_3_is_no_chat_model(task):
    with pytest.raises(refzoo.RefzooError, match=r"Decision 3\.0"):
        refzoo.load(LAYOUTS / "folder-decision3-tied/model", task=task)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_gguf_keys_that_change_nothing_are_passed_over(family, tiny, tmp_path):
    source = tiny(family, "f32")
    prefix = FAMILIES[family].gguf.architecture
    idle = {
        "expert_shared_feed_forward_length": 0,
        "expert_shared_count": 0,
        "expert_group_count": 1,
        "nextn_predict_layers": 0,
        "attention.max_alibi_bias": 0.0,
        "logit_scale": 1.0,
        "rope.scaling.yarn_beta_fast": 32.0,
        "vision.block_count": 2,
    }
    file = edit_gguf(source, tmp_path / "idle.gguf", {f"{prefix}.{key}": value for key, value in idle.items()})
    assert refzoo.load_config(file) == refzoo.load_config(source)
    with pytest.raises(refzoo.RefzooError, match="logit_scale"):
        refzoo.load_config(edit_gguf(source, tmp_path / "scaled.gguf", {f"{prefix}.logit_scale": 0.5}))


def test_folder_keys_that_change_nothing_are_passed_over(folder):
    root = folder("llama")
    config = refzoo.load_config(root)
    edit_json(root / "config.json", sliding_window=8192, query_pre_attn_scalar=64, no_rope_layers=[1, 1])
    assert refzoo.load_config(root) == config
    edit_json(root / "config.json", no_rope_layers=[1, 0])
    with pytest.raises(refzoo.RefzooError, match="no_rope_layers"):
        refzoo.load_config(root)


def test_qwen3_5_three_levels_deep_beside_its_other_parts(folder):
    root = folder("qwen3_5")
    expected = outputs(refzoo.load(root))

    def nest(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model." + 3 * "language_model.", 1)] = tensors.pop(name)
        tensors["model.language_model.visual.pos_embed.weight"] = torch.ones(2)
        tensors["model.mtp.fc.weight"] = torch.ones(2)

    edit_safetensors(root / "model.safetensors", nest)
    close(outputs(refzoo.load(root)), expected, 0)


def test_a_gguf_runs_past_a_window_that_llama_cpp_ignores_only_when_asked(tiny, tmp_path):
    source = tiny("qwen3", "f32")
    file = edit_gguf(source, tmp_path / "window.gguf", {"qwen3.attention.sliding_window": 4})
    ids = [5, 6, 7, 8, 9]
    expected = refzoo.load(source).logits(ids)
    close(refzoo.load(file).logits(ids[:4]), expected[:4])
    with pytest.raises(refzoo.RefzooError, match="context"):
        refzoo.load(file).logits(ids)
    close(refzoo.load(file, context=5).logits(ids), expected)


def test_a_gguf_that_llama_cpp_would_run_wrongly_is_not_written(tmp_path):
    model = tiny_model("qwen3", rope=RopeConfig(yarn=Yarn(4.0, 2048, beta_fast=16.0)))
    with pytest.raises(refzoo.RefzooError, match=r"YaRN betas.*llama\.cpp ignores.*save a folder"):
        model.save(tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ["folder", "file.gguf"])
@pytest.mark.parametrize("head", [None, "embedder", "decision2"])
def test_a_save_keeps_longropes_long_factors(head, name, tmp_path):
    rope = RopeConfig(longrope=LongRope((1.0,) * 32, (8.0,) * 32, 512))
    base = tiny_model("llama", rope=rope, tie_word_embeddings=True)
    source = (tiny_model(head, backbone=base.config) if head else base).save(tmp_path / "base")
    model = refzoo.load(source, context=4096)
    saved = model.save(tmp_path / name)
    close(outputs(refzoo.load(saved)), outputs(model))
    close(outputs(refzoo.load(saved, context=512)), outputs(refzoo.load(source)))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_model_from_a_qwen3_5_gguf_can_be_pickled(family, packed, tiny):
    model = refzoo.load(tiny(family, "q8_0"), packed=packed)
    close(pickle.loads(pickle.dumps(model)).logits(TEXTS[0]), model.logits(TEXTS[0]), 0)
