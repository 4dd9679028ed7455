"""A verdict says what it rests on, and takes what real ports produce."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

import numpy_port
import refzoo
from helpers import noise
from numpy_mistakes import port
from ports import about, run_transformers
from refzoo import RefzooError
from refzoo.tiny_models import tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
IDS = [31, 41, 59, 26, 53, 58, 97]
STEPS = 2
PASSES = ("", "step.0.", "step.1.")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("verdicts")
    model = tiny_model("qwen3", **SIZES)
    model.save(root / "model")
    model.save(root / "model.gguf")
    return root


@pytest.fixture(scope="module")
def golden(root):
    return refzoo.golden(root / "model", root / "golden.safetensors", prompt=IDS, steps=STEPS)


@pytest.fixture
def right(golden):
    return {key: values for key, values in load_file(golden).items() if not key.startswith("input.")}


@pytest.fixture
def alone(golden, root, tmp_path):
    """The golden, where its model cannot be found."""
    path = tmp_path / "alone.safetensors"
    path.write_bytes(golden.read_bytes().replace(str(root).encode(), str(root).upper().encode()))
    return path


def only(tensors, pattern):
    return {key: values for key, values in tensors.items() if re.search(pattern, key)}


def first_line(report):
    return str(report).partition("\n")[0]


def test_the_first_line_names_what_was_ignored(golden, right, tmp_path, cli):
    tensors = {"model.layers.0": right["model.layers.0"], "logits": right["lm_head"] * 2}
    tensors["step_0.lm_head"] = right["step.0.lm_head"] * 2
    save_file(tensors, file := tmp_path / "port.safetensors")
    line = first_line(refzoo.compare(golden, file))
    assert "(model.layers.0), but without lm_head and without the cached steps" in line
    assert "logits (did you mean lm_head?), step_0.lm_head (did you mean step.0.lm_head?)" in line
    for pattern, missing in (("lm_head", "lm_head"), ("step.*", "step.0"), ("model.layers.*", "model.layers.1")):
        run = cli("compare", golden, file, "--require", pattern)
        assert (run.status, run.out.startswith("FAILED: required, and missing"), missing in run.out) == (1, True, True)
    assert cli("compare", golden, file, "--require", "model.layers.0").status == 0
    assert cli("compare", golden, file, "--require", "logit").status == 2

    (tmp_path / "names.json").write_text(json.dumps({"logits": "lm_head", "step_{}.": "step.{}."}))
    run = cli("compare", golden, file, "--names", tmp_path / "names.json", "--json", "--no-explain")
    wrong = [line["name"] for line in json.loads(run.out)["tensors"] if not line["passed"]]
    assert (run.status, wrong) == (1, ["lm_head", "step.0.lm_head"])


def test_a_replay_can_be_required(golden, alone, right):
    assert refzoo.compare(golden, right, require_replay=True).passed
    assert "end to end, with no replay" in first_line(refzoo.assert_matches(alone, right))
    assert first_line(refzoo.compare(alone, right, require_replay=True)).startswith("FAILED: a replay is required")


def test_a_pass_on_logits_alone_in_bfloat16_is_called_weak(golden, right):
    halves = {key: values.bfloat16() for key, values in right.items()}
    assert re.search(
        r"weak: .*lm_head may be off by \d+%; save model.layers.\*",
        first_line(refzoo.compare(golden, only(halves, "lm_head"))),
    )
    assert refzoo.compare(golden, halves).weakness is None
    assert refzoo.compare(golden, only(right, "lm_head")).weakness is None


@pytest.mark.parametrize("has_model", [True, False])
def test_a_huge_channel_hides_nothing(tmp_path, has_model):
    model = tiny_model("qwen3", **SIZES, tie_word_embeddings=False)
    model.module.model.embed_tokens.weight.data[:, 7] = 3000
    golden = refzoo.golden(folder := model.save(tmp_path / "model"), tmp_path / "golden", prompt=IDS, steps=0)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    correct = only(run_transformers(theirs, golden), r"layers\.\d$")
    theirs.model.layers[1].mlp.down_proj.weight.data *= 1.3
    wrong = only(run_transformers(theirs, golden), r"layers\.\d$")
    if not has_model:
        shutil.rmtree(folder)
    assert refzoo.compare(golden, correct).passed
    assert refzoo.compare(golden, wrong, explain=False).first_failure == "model.layers.1"


def rounding_cache(rounded):
    return port(attend=lambda self, right, q, keys, values: right(q, rounded(keys), rounded(values)))


def as_q8_0(cached):
    blocks = cached.reshape(-1, 32)
    steps = np.abs(blocks).max(-1, keepdims=True) / 127 + 1e-30
    return (np.round(blocks / steps) * steps).reshape(cached.shape)


@pytest.mark.parametrize(
    ("cache", "rounded"), [("float16", lambda x: x.astype(np.float16).astype(np.float32)), ("q8_0", as_q8_0)]
)
def test_a_cache_type_loosens_only_attention(root, golden, tmp_path, cache, rounded):
    numpy_port.main(root / "model.gguf", golden, tmp_path, rounding_cache(rounded))
    assert not refzoo.compare(golden, tmp_path, explain=False).passed
    report = refzoo.assert_matches(golden, tmp_path, cache_type=cache)
    assert all((line["limit"] > 1e-9) == line["name"].endswith("attend") for line in report.tensors)


def test_it_says_in_which_arithmetic_a_port_would_pass(root, golden, right):
    halves = run_transformers(AutoModelForCausalLM.from_pretrained(root / "model", dtype=torch.float16), golden)
    report = refzoo.compare(
        golden, {key: values.float() for key, values in only(halves, "0.input_l|0.self_attn.q").items()}
    )
    assert (report.passed, report.would_pass_as) == (False, "float16")
    assert "This would pass as float16" in report.likely_cause
    right["model.norm"] += 1e-4 * right["model.norm"].sin()
    assert refzoo.compare(golden, right).would_pass_as is None


def test_a_tolerance_applies_where_it_matches(golden, right, tmp_path, cli):
    tensors = {key: values * 1.001 if "lm_head" in key else values for key, values in right.items()}
    save_file(tensors, file := tmp_path / "port.safetensors")
    report = refzoo.assert_matches(golden, file, tolerance={"lm_head": 1e-5})
    assert [line["name"] for line in report.tensors if line["limit"] > 1e-9] == [f"{p}lm_head" for p in PASSES]
    statuses = [
        cli("compare", golden, file, "--no-explain", "--tolerance", text).status
        for text in ("1e-5", "lm_head=1e-7", "head=1", "lm_head=x", "lm_head=-1")
    ]
    assert statuses == [0, 1, 2, 2, 2]


def test_kl_and_top_1_agreement(golden, right):
    logits = right["lm_head"].clone()
    logits[0] = -logits[0]
    report = refzoo.compare(golden, {"lm_head": logits}, explain=False)
    expected = F.kl_div(logits.log_softmax(-1), right["lm_head"].softmax(-1), reduction="batchmean")
    assert (report.kl, report.top1_agreement) == (pytest.approx(float(expected), rel=1e-4), 6 / 7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_log_probabilities_are_judged(golden, alone, right, dtype):
    for file in (golden, alone):
        for factor in (1, 1.3):
            tensors = {
                key: (values * factor).log_softmax(-1).to(dtype) for key, values in only(right, "lm_head").items()
            }
            assert refzoo.compare(file, tensors, explain=False).passed == (factor == 1)


def test_replies_and_bare_tokens(root, golden, right, tmp_path):
    tokens = about(golden)["inputs"]["token_ids"]
    tokenizer = refzoo.load_tokenizer(root / "model")
    best = [right[f"{prefix}lm_head"][-1].log_softmax(-1).topk(5) for prefix in PASSES]
    top = [
        {f"token_id:{token}": value for token, value in zip(row.indices.tolist(), row.values.tolist(), strict=True)}
        for row in best
    ]
    columns = {
        "tokens": [f"token_id:{token}" for token in tokens],
        "token_logprobs": [max(row.values()) for row in top],
        "top_logprobs": top,
    }
    reply = {"choices": [{"text": "", "logprobs": columns}], "usage": {"prompt_tokens": len(IDS)}}
    (tmp_path / "reply.JSON").write_text(json.dumps(reply), encoding="utf-8-sig")
    assert len(refzoo.assert_matches(golden, tmp_path / "reply.JSON", arithmetic="float32").tensors) == 3
    assert "ran a prompt of 8 tokens" in refzoo.compare(golden, reply | {"usage": {"prompt_tokens": 8}}).likely_cause
    top[1][next(reversed(top[1]))] -= 0.01
    assert refzoo.compare(golden, reply, arithmetic="float32").first_failure == "step.0.lm_head"

    for given in (tokens, {"token_ids": tokens}, {"choices": [{"message": {"content": tokenizer.decode(tokens)}}]}):
        assert "weak" in first_line(refzoo.assert_matches(golden, given))
    worst = int(right["step.0.lm_head"].argmin())
    assert f"Position 8 is token {worst}" in refzoo.compare(golden, [tokens[0], worst]).likely_cause
    for bad in ([512], [1.5], {"choices": []}, {"choices": [{"text": ""}]}):
        with pytest.raises(RefzooError):
            refzoo.compare(golden, bad)


@pytest.mark.parametrize("patterns", [None, "model.norm"])
def test_a_token_may_win_a_near_tie(tmp_path, patterns):
    model = tiny_model("llama", **SIZES)
    best, head = int(model.logits(IDS)[-1].argmax()), model.module.lm_head.weight.data
    head[best - 1] = head[best] * (1 - 1e-4)
    golden = refzoo.golden(model, tmp_path / "golden", prompt=IDS, steps=1, patterns=patterns)
    assert "only up to position 7, where token" in first_line(refzoo.assert_matches(golden, [best - 1, 0]))
    assert not refzoo.compare(golden, [best - 1, 0], arithmetic="float32").passed


def test_a_ports_own_ids_are_compared(golden, right):
    block = only(right, r"^model.layers.0$")
    tokens = about(golden)["inputs"]["token_ids"]
    for ids in (IDS, IDS + tokens[:2]):
        assert refzoo.assert_matches(golden, block | {"prompt_ids": ids, "token_ids": tokens}).not_in_golden == []
    refzoo.assert_matches(golden, block | {"prompt_ids": [*IDS, 0, 0], "attention_mask": [1] * 7 + [0, 0]})
    report = refzoo.compare(golden, block | {"prompt_ids": [*IDS[:4], 5, *IDS[5:]]})
    assert (report.first_failure, "position 4 is token 5" in report.likely_cause) == ("prompt_ids", True)
    assert not refzoo.compare(golden, block | {"prompt_ids": [1, *IDS]}).passed
    worst = int(right["lm_head"][-1].argmin())
    assert refzoo.compare(golden, block | {"token_ids": [worst]}).first_failure == "token_ids"


def test_positions_are_absolute_and_the_verdict_comes_first(golden, right):
    heard = []
    report = refzoo.compare(golden, {"step.1.model.norm": right["step.1.model.norm"] * 2}, on_verdict=heard.append)
    assert heard == [first_line(report)]
    assert (report.tensors[0]["position"], "from position 8" in heard[0]) == (8, True)
    assert refzoo.compare(golden, {"model.norm": right["model.norm"] * 2}, explain=False).likely_cause is None


def joined(right, path):
    return torch.cat([right[prefix + path] for prefix in PASSES])


FORMS = {
    "right padding": lambda t, path: {path: F.pad(t[path], (0, 0, 0, 2))[None], "attention_mask": [1] * 7 + [0, 0]},
    "left padding": lambda t, path: {path: F.pad(t[path], (0, 0, 1, 0), value=7), "attention_mask": [0] + [1] * 7},
    "prompt and steps": lambda t, path: {path: joined(t, path)},
    "in a larger buffer": lambda t, path: {
        path: F.pad(joined(t, path), (0, 0, 0, 7)).flatten(),
        "attention_mask": [1] * 9 + [0] * 7,
    },
    "last rows": lambda t, path: {path: joined(t, path)[-3:]},
}


@pytest.mark.parametrize("path", ["model.layers.1", "lm_head"])
@pytest.mark.parametrize("form", FORMS)
def test_padding_and_joined_steps(golden, right, form, path):
    count = 1 if "padding" in form else 3
    assert len(refzoo.assert_matches(golden, FORMS[form](right, path)).tensors) == count
    key = PASSES[count - 1] + path
    right[key][-1] = right[key][-1].flip(0)
    assert refzoo.compare(golden, FORMS[form](right, path), explain=False).first_failure == key


def test_steps_that_are_all_wrong_are_no_padding(golden, right):
    assert (
        refzoo.compare(golden, {"lm_head": F.pad(right["lm_head"], (0, 0, 0, 2))}, explain=False).first_failure
        == "step.0.lm_head"
    )


def test_vocabularies_of_another_size(root, golden, right):
    logits, tokens = right["lm_head"], len(refzoo.load_tokenizer(root / "model"))
    masked = logits.index_fill(1, torch.arange(tokens, 512), -torch.inf)
    padded = F.pad(logits, (0, 64), value=-1e30)
    for given in (padded, padded.flatten(), padded[-1], logits[:, :tokens], masked):
        assert refzoo.compare(golden, {"lm_head": given}).passed
        assert not refzoo.compare(golden, {"lm_head": given * 1.01}, explain=False).passed
    assert not refzoo.compare(golden, {"lm_head": logits[:, : tokens - 1]}).passed


def test_fused_projections(golden, right):
    attention, mlp = "model.layers.1.self_attn", "step.0.model.layers.0.mlp"
    qkv = torch.cat([right[f"{attention}.{part}_proj"] for part in "qkv"], -1)
    gate, up = right[f"{mlp}.gate_proj"], right[f"{mlp}.up_proj"]
    tensors = {f"{attention}.qkv_proj": qkv[None], f"{mlp}.gate_up_proj": torch.cat((gate, up), -1)}
    assert len(refzoo.assert_matches(golden, tensors).tensors) == 5
    swapped = refzoo.compare(golden, {f"{mlp}.gate_up_proj": torch.cat((up, gate), -1)}, explain=False)
    assert swapped.first_failure == f"{mlp}.gate_proj"


def test_a_map_of_names(golden, right):
    tensors = {"blk.1.out": right["model.layers.1"], "step.0.blk.0.out": right["step.0.model.layers.0"]}
    report = refzoo.assert_matches(golden, tensors, names={"blk.{}.out": "model.layers.{}", "x": "lm_head"})
    assert (len(report.tensors), report.notes) == (2, ["these entries of names match none of the port's tensors: x"])
    for names in ({"blk.*": "model"}, {"blk.1.out": 1}, {"blk.1.out": "step.0.blk.0.out"}):
        with pytest.raises(RefzooError, match="names"):
            refzoo.compare(golden, tensors, names=names)


def test_raw_files_and_jaxs_bfloat16(golden, right, tmp_path):
    for key in ("model.layers.0.self_attn.q_norm", "lm_head", "step.0.lm_head"):
        right[key].numpy().tofile(tmp_path / f"{key}.bin")
    np.array(IDS, "<i4").tofile(tmp_path / "prompt_ids.bin")
    report = refzoo.assert_matches(golden, tmp_path)
    assert (len(report.tensors), report.notes) == (3, ["the port's prompt_ids are the golden's"])
    (tmp_path / "lm_head.bin").write_bytes(b"12345")
    with pytest.raises(RefzooError, match=r"lm_head\.bin: its size"):
        refzoo.compare(golden, tmp_path)

    arrays = {"model.norm": right["model.norm"].numpy().astype(ml_dtypes.bfloat16)}
    np.savez(tmp_path / "port.npz", **arrays)
    for given in (arrays, tmp_path / "port.npz"):
        assert refzoo.assert_matches(golden, given).arithmetic == "bfloat16"


@torch.no_grad()
def test_transformers_own_outputs(root, golden, alone):
    model, ids = AutoModelForCausalLM.from_pretrained(root / "model"), torch.tensor([IDS])
    output = model(ids, output_hidden_states=True)
    names = ["model.embed_tokens", "model.layers.0", "model.norm"]
    for file in (golden, alone):
        assert [line["name"] for line in refzoo.assert_matches(file, output).tensors] == [*names, "lm_head"]
        for given in (output.hidden_states, {"hidden_states": torch.stack(output.hidden_states)}):
            assert [line["name"] for line in refzoo.assert_matches(file, given).tensors] == names
    options = {"output_hidden_states": True, "output_logits": True, "return_dict_in_generate": True}
    assert (
        len(refzoo.assert_matches(golden, model.generate(ids, max_new_tokens=3, do_sample=False, **options)).tensors)
        == 12
    )


def test_a_golden_from_ids_on_the_command_line(root, golden, tmp_path, cli):
    run = cli("golden", root / "model", "--prompt-ids", str(IDS), "--steps", STEPS, "-o", root / "from-ids")
    assert (root / "from-ids").read_bytes() == golden.read_bytes()
    assert "nearest to overflowing float16" in run.out
    assert cli("golden", root / "model", "--ids", "1 2", "--step-ids", "9,8", "-o", tmp_path / "golden").status == 0
    fed = about(tmp_path / "golden")
    assert (fed["format_version"], fed["inputs"]["token_ids"][:2]) == (4, [9, 8])
    for ids in ("1,x", "-1", "512", ""):
        assert cli("golden", root / "model", f"--ids={ids}", "-o", tmp_path / "other").status == 2


def test_a_speech_decoder_alone(tiny, tmp_path, cli):
    whole = refzoo.golden(tiny("cohere_asr"), tmp_path / "whole", audio=noise(7700), steps=1)
    tensors = load_file(whole)
    np.save(tmp_path / "states.npy", tensors["model.decoder.proj"].numpy())
    golden = tmp_path / "golden"
    arguments = ("--encoder-states", tmp_path / "states.npy", "--no-encoder", "--steps", 1, "-o", golden)
    assert cli("golden", tiny("cohere_asr"), *arguments).status == 0
    assert torch.equal(load_file(golden)["step.0.proj_out"], tensors["step.0.proj_out"])
    decoder = refzoo.load(tiny("cohere_asr"), encoder=False)
    for file in (whole, golden):
        for options in ({"model": decoder}, {"encoder": False}, {}):
            report = refzoo.compare(file, {"proj_out": tensors["proj_out"]}, **options)
            assert (report.passed, report.method) == (True, "replay")
    with pytest.raises(RefzooError, match=r"must be \[frames, 64\]"):
        refzoo.golden(decoder, golden, encoder_states=torch.ones(3, 5))


def test_tokens_beside_tensors_hide_nothing(golden, right):
    tokens = about(golden)["inputs"]["token_ids"]
    for extra in ({"tokens": tokens}, {"text": "Hi"}, {"hidden_states": right["model.norm"][None]}):
        assert refzoo.compare(golden, {"lm_head": right["lm_head"]} | extra).not_in_golden == list(extra)
        assert not refzoo.compare(golden, {"lm_head": (right["lm_head"] * 5).tolist()} | extra, explain=False).passed
    assert refzoo.compare(golden, {"lm_head": right["lm_head"], "token_ids": IDS + tokens}).passed
    assert not refzoo.compare(golden, {"prompt_ids": [5] * 7, "tokens": tokens}).passed


def test_a_token_that_is_not_the_replys_own_best_fails(golden, right):
    log_p = right["lm_head"][-1].log_softmax(-1)
    best, worst = ({"id": int(token), "logprob": float(log_p[token])} for token in (log_p.argmax(), log_p.argmin()))
    assert "sampled or misread" in refzoo.compare(golden, [worst | {"top_logprobs": [best]}]).likely_cause


@pytest.mark.parametrize("spare", [1, 3])
def test_rows_that_no_mask_explains_are_refused(golden, right, spare):
    longer = {"lm_head": F.pad(right["lm_head"], (0, 0, 0, spare), value=1)}
    with pytest.raises(refzoo.RefzooError, match="rows for 7 tokens; mark the padding in attention_mask"):
        refzoo.compare(golden, longer)
