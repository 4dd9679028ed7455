"""Files that llama.cpp wrote, ours in llama.cpp, and llama.cpp as a port to check."""

import shutil
import sys

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import refzoo
from helpers import REQUEST, SMOL, close, edit_gguf, nmse, outputs
from oracles import HOME, run, smol_gguf, tool
from ports import run_transformers
from refzoo.goldens.record.inputs import Pass
from refzoo.goldens.runtimes.llama_live import run_live
from refzoo.ops import Llama3Scaling, RopeConfig, Yarn
from refzoo.tiny_models import tiny_model

pytestmark = pytest.mark.oracle
PROMPT = "The capital of France is Paris, and the capital of Spain is"


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_smollm2_ggufs_give_transformers_tokens(kind, smol):
    file = smol_gguf(kind)
    ours, theirs = (
        refzoo.load(file),
        AutoModelForCausalLM.from_pretrained(HOME, gguf_file=file.name, dtype=torch.float32),
    )
    for prompt in (PROMPT, "def fibonacci(n):\n", "In 1969, Über Café 東京"):
        result = ours.generate(prompt, 16)
        ids = torch.tensor([smol.tokenizer.encode(prompt)])
        assert (
            result.prompt_ids + result.token_ids == theirs.generate(ids, do_sample=False, max_new_tokens=16)[0].tolist()
        )
        assert nmse(ours.logits(prompt), theirs(ids).logits[0].detach()) < 1e-10
    assert ours.chat_ids("Hi") == smol.chat_ids("Hi")
    assert set(ours.tokenizer.end_ids) >= set(smol.tokenizer.end_ids)


@pytest.mark.parametrize(
    "kind",
    [
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q2_K",
        "Q3_K_M",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "IQ4_NL",
        "IQ4_XS",
        "IQ3_S",
        "TQ2_0",
    ],
)
def test_llama_quantizes_files_read_as_in_gguf_and_run_as_in_llama_cpp(tiny, tmp_path, kind):
    """The Q types are our own code, which must give the bits of the `gguf` package.

    refzoo hands the IQ and TQ types to that package, so there the bits show only that the right bytes are read, in the
    right shape. What checks their values is the run in llama.cpp.
    """
    tool("llama-quantize", tiny("qwen3", "f32"), tmp_path / "q.gguf", kind)
    ours = refzoo.load_state_dict(tmp_path / "q.gguf", names="file")
    for tensor in gguf.GGUFReader(tmp_path / "q.gguf").tensors:
        assert gguf.dequantize(tensor.data, tensor.tensor_type).tobytes() == ours[tensor.name].numpy().tobytes()
    refzoo.assert_matches(refzoo.golden(tmp_path / "q.gguf", tmp_path / "golden", prompt=PROMPT), tmp_path / "q.gguf")


def test_a_split_file_opens_from_any_shard(tiny, tmp_path):
    tool("llama-gguf-split", "--split-max-tensors", 9, tiny("llama", "f32"), tmp_path / "part")
    shards = sorted(tmp_path.glob("part-*"))
    assert len(shards) == 3
    for source in (*shards, tmp_path):
        assert torch.equal(outputs(refzoo.load(source)), outputs(refzoo.load(tiny("llama"))))
    shards[1].unlink()
    with pytest.raises(refzoo.RefzooError, match=r"part-00002-of-00003\.gguf is missing"):
        refzoo.load(shards[0])


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen3", {}),
        ("qwen3", {"rope": RopeConfig(base=1e4, yarn=Yarn(4.0, 64))}),
        ("qwen3", {"rope": RopeConfig(base=1e4, yarn=Yarn(4.0, 64, attention_factor=1.5))}),
        ("llama", {"rope": RopeConfig(scale=0.25), "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope": RopeConfig(llama3=Llama3Scaling(8.0, 64))}),
    ],
)
def test_llama_cpp_runs_our_language_models(tmp_path, architecture, changes):
    model = tiny_model(architecture, **changes)
    file, ids = model.save(tmp_path / "ours.gguf"), model.tokenizer.encode(PROMPT)
    close(run_live(file, "text", {"": Pass(ids)}, ["lm_head"])["lm_head"], model.logits(ids), 1e-4)
    refzoo.assert_matches(refzoo.golden(file, tmp_path / "golden", prompt=PROMPT), file)


def test_llama_cpp_tokenizes_our_file_as_we_do(smol, tmp_path):
    file, text = smol.save(tmp_path / "ours.gguf", "q8_0"), "It's 12345 o'clock,\n  Über<|im_end|>東京"
    assert tool("llama-tokenize", "-m", file, "-p", text, "--ids").stdout.splitlines()[-1] == str(
        smol.tokenizer.encode(text)
    )


@pytest.mark.parametrize("quant", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_llama_cpp_runs_our_decision_files(tiny, tmp_path, quant):
    file = tiny("decision2", quant)
    report = refzoo.assert_matches(refzoo.golden(file, tmp_path / "golden", request=REQUEST), file)
    assert {"head", "question.1.head", "question.2.head"} <= {line["name"] for line in report.tensors}


def test_llama_cpps_converter_reads_our_folder(smol, tmp_path):
    run(
        sys.executable,
        HOME / "source/convert_hf_to_gguf.py",
        smol.save(tmp_path / "ours"),
        "--outtype",
        "f32",
        "--outfile",
        tmp_path / "theirs.gguf",
    )
    assert torch.equal(outputs(refzoo.load(tmp_path / "theirs.gguf")), outputs(smol))


@pytest.mark.parametrize("kind", ["F32", "Q8_0", "Q4_K_M"])
def test_live_llama_cpp_passes(kind, tmp_path):
    report = refzoo.assert_matches(refzoo.golden(smol_gguf(kind), tmp_path / "golden", prompt=PROMPT), smol_gguf(kind))
    assert len(report.tensors) == 5 * (30 * 16 + 3)
    assert np.median([line["error"] for line in report.tensors]) < 1e-12


def test_a_norm_that_is_off_by_a_thousandth_is_named(tmp_path):
    copy = edit_gguf(
        smol_gguf("Q8_0"), tmp_path / "copy.gguf", tensors={"blk.17.ffn_norm.weight": lambda values: values * 1.001}
    )
    report = refzoo.compare(refzoo.golden(smol_gguf("Q8_0"), tmp_path / "golden", prompt=PROMPT, steps=1), copy)
    assert report.first_failure == "model.layers.17.post_attention_layernorm"
    assert "a constant factor of 1.001" in report.likely_cause


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_llama_results_both_ways(kind, tmp_path):
    file, prompt = shutil.copy(smol_gguf(kind), tmp_path / "model.gguf"), "The capital of France is Paris, and"
    golden = refzoo.golden(file, tmp_path / "golden", prompt=prompt, steps=0, patterns="lm_head")
    tool("llama-results", "-m", file, "-p", prompt, "-o", tmp_path / "theirs.gguf")
    refzoo.assert_matches(golden, tmp_path / "theirs.gguf")
    check = tool(
        "llama-results",
        "-m",
        file,
        "-p",
        prompt,
        "-o",
        refzoo.export_golden(golden, tmp_path / "ours.gguf"),
        "--check",
        check=False,
    )
    assert (check.returncode == 0) == (kind == "F32")  # its limit is below Q8_0's rounding


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.float32, "float32"), (torch.bfloat16, "bfloat16"), (torch.float16, "float16")]
)
def test_transformers_passes_on_smollm2(dtype, kind, tmp_path):
    golden = refzoo.golden(SMOL, tmp_path / "golden", prompt=PROMPT, steps=2)
    assert (
        refzoo.assert_matches(
            golden, run_transformers(AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype), golden)
        ).arithmetic
        == kind
    )
