"""Keys and layouts that other programs' converters write, and what of them goes along into a new file."""

import shutil
import warnings

import gguf
import numpy as np
import pytest
import torch

import refzoo
from helpers import edit_gguf, edit_json, nmse, outputs
from refzoo import RefzooError
from refzoo.ops import RopeConfig, Yarn
from refzoo.tiny_models import tiny_model
from training_data import CHATS

YARN = RopeConfig(base=1e6, yarn=Yarn(4.0, 2048))


@pytest.mark.parametrize(("key", "value"), [("yarn_attn_factor", 0.878), ("yarn_ext_factor", 0.5)])
def test_yarn_keys_that_llama_cpp_ignores_are_ignored_by_name(tmp_path, key, value):
    plain = tiny_model("qwen3", rope=YARN).save(tmp_path / "plain.gguf")
    file = edit_gguf(plain, tmp_path / "r1.gguf", {f"qwen3.rope.scaling.{key}": value})
    with pytest.warns(UserWarning, match=f"{key} = {value} is ignored"):
        assert refzoo.load_config(file).rope == YARN


def test_our_own_yarn_magnitude_keeps_its_meaning(tmp_path):
    model = tiny_model("qwen3", rope=RopeConfig(yarn=Yarn(4.0, 2048, attention_factor=0.878)))
    with warnings.catch_warnings(action="error"):
        assert refzoo.load_config(model.save(tmp_path / "m.gguf")).rope.yarn.magnitude == pytest.approx(0.878)


def test_attn_factor_in_a_folder_is_ignored_as_in_transformers(folder):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "attn_factor": 0.878}
    edit_json((root := folder("qwen3")) / "config.json", rope_scaling=scaling)
    with pytest.warns(UserWarning, match=r"rope_scaling\.attn_factor = 0\.878 is ignored"):
        assert refzoo.load_config(root).rope == YARN


def test_ollamas_head_dim(tiny, tmp_path):
    source = tiny("llama", "f32")
    alone = {"llama.attention.key_length": None, "llama.attention.value_length": None}
    for keys in ({}, alone):
        file = edit_gguf(source, tmp_path / "blob", keys | {"llama.attention.head_dim": 64})
        assert refzoo.load_config(file) == refzoo.load_config(source)
        with pytest.raises(RefzooError, match=r"head_dim = 32|misshapen|rotate 64 of 32"):
            refzoo.load(edit_gguf(source, tmp_path / "blob", keys | {"llama.attention.head_dim": 32}))
    slipped = edit_gguf(source, tmp_path / "blob", {"llama.attention.head_dim": 64, "llama.rope.dimension_count": 32})
    with pytest.warns(UserWarning, match="dimension_count = 32"):
        assert refzoo.load_config(slipped) == refzoo.load_config(source)


def join_qkv(source, target, leaves=("weight", "bias")):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    data = {tensor.name: tensor.data for tensor in reader.tensors}
    for tensor in reader.tensors:
        if ".attn_q." in tensor.name and tensor.name.endswith(leaves):
            parts = [data[tensor.name.replace("attn_q", f"attn_{part}")] for part in "qkv"]
            writer.add_tensor(tensor.name.replace("_q.", "_qkv."), np.concatenate(parts), raw_dtype=tensor.tensor_type)
        elif not (tensor.name.split(".")[-2] in ("attn_k", "attn_v") and tensor.name.endswith(leaves)):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize(
    ("architecture", "changes", "leaves"),
    [
        ("qwen3", {}, ("weight",)),
        ("decision2", {}, ("weight",)),
        ("llama", {"attention_bias": True}, ("weight",)),
        ("llama", {"attention_bias": True}, ("weight", "bias")),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_joined_qkv_is_taken_apart(tmp_path, architecture, changes, leaves, packed):
    apart = tiny_model(architecture, **changes).save(tmp_path / "apart.gguf", "q8_0")
    joined = join_qkv(apart, tmp_path / "joined.gguf", leaves)
    assert "blk.0.attn_k.weight" not in refzoo.load_state_dict(joined, names="file")
    assert torch.equal(*(outputs(refzoo.load(file, packed=packed)) for file in (apart, joined)))


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore:.*is ignored")
@pytest.mark.parametrize("architecture", ["qwen3", "llama"])
def test_llama_cpp_agrees_on_a_joined_qkv_and_a_yarn_attn_factor(tmp_path, architecture):
    from refzoo.goldens.record.inputs import Pass
    from refzoo.goldens.runtimes.llama_live import run_live

    plain = tiny_model(architecture, rope=YARN).save(tmp_path / "plain.gguf")
    keyed = edit_gguf(plain, tmp_path / "keyed.gguf", {f"{architecture}.rope.scaling.yarn_attn_factor": 0.878})
    file = join_qkv(keyed, tmp_path / "joined.gguf")
    ids = list(range(5, 45))
    theirs = run_live(file, "text", {"": Pass(ids)}, ["lm_head"])["lm_head"]
    assert nmse(refzoo.load(file).logits(ids), theirs) < 1e-10


def test_all_tensors_of_unknown_types_are_named(tiny, tmp_path):
    content = bytearray(tiny("llama", "q8_0").read_bytes())
    names = {"blk.0.ffn_up.weight": 201, "blk.1.attn_v.weight": 202, "output.weight": 202}
    for tensor in gguf.GGUFReader(tiny("llama", "q8_0")).tensors:
        if tensor.name in names:
            content[tensor.field.offset + sum(part.nbytes for part in tensor.field.parts[:4])] = names[tensor.name]
    (tmp_path / "new.gguf").write_bytes(content)
    for read in (refzoo.load, lambda file: refzoo.load_state_dict(file, names="file")):
        with pytest.raises(RefzooError) as error:
            read(tmp_path / "new.gguf")
        assert all(name in str(error.value) for name in (*names, "201", "202"))


def keys_of(file):
    return {name: (field.contents(), field.types) for name, field in gguf.GGUFReader(file).fields.items()}


def test_gguf_to_gguf_keeps_the_keys_that_are_still_true(tiny, tmp_path):
    kept = {
        "someone.note": "mine",
        "someone.counts": [3, -1],
        "someone.share": 0.1,
        "general.sampling.top_k": 20,
        "general.years": [2025, 2026],
        "tokenizer.ggml.eot_token_id": 300,
        "tokenizer.ggml.fim_pre_token_id": 301,
    }
    about_the_network = {"qwen3.vocab_size": 512}
    stale = {"quantize.imatrix.file": "imatrix.dat", "general.quantized_by": "someone"}
    source = edit_gguf(tiny("qwen3", "q8_0"), tmp_path / "source.gguf", kept | about_the_network | stale)
    before = keys_of(source)
    after = keys_of(refzoo.load(source).save(tmp_path / "again.gguf", "q4_0"))
    for key in kept | about_the_network:
        assert after[key][0] == before[key][0]
        assert after[key][1] == before[key][1] or key.endswith("_token_id")  # llama.cpp wants those unsigned.
    assert not after.keys() & stale.keys()

    rows = [{"text": text, "label": text} for text in "ab"]
    refzoo.finetune(source, rows, tmp_path / "head.gguf", "head", "decision", question="Which?", epochs=1)
    after = keys_of(tmp_path / "head.gguf")
    assert after.keys() >= kept.keys()
    assert not after.keys() & about_the_network.keys()


def test_a_qwen3_with_an_mlp_bias_is_saved_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="does not apply .*bias.* to qwen3, so only refzoo"):
        tiny_model("qwen3", mlp_bias=True).save(tmp_path / "folder")


def cut_off(base, output, monkeypatch, **options):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("refzoo.training.finetuning.export", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        refzoo.finetune(base, CHATS, output, epochs=1, **options)
    (checkpoint,) = output.parent.glob("*.checkpoint-*")
    return checkpoint


@pytest.mark.parametrize(("packed", "short_name"), [(True, False), (True, True), (False, False)])
def test_a_run_does_not_resume_another_bases_checkpoint(tmp_path, monkeypatch, packed, short_name):
    model = tiny_model("llama")
    base = model.save(tmp_path / "base.gguf", "q8_0")
    model.module.model.layers[1].mlp.down_proj.weight.data[100:] *= -1
    other = model.save(tmp_path / "other.gguf", "q8_0")
    checkpoint = cut_off(base, tmp_path / "out.gguf", monkeypatch, packed=packed)
    if short_name:
        checkpoint = shutil.move(checkpoint, str(checkpoint).rpartition("-")[0] + ".safetensors")
    with pytest.warns(UserWarning, match="another model"):
        assert refzoo.finetune(other, CHATS, tmp_path / "out.gguf", epochs=1, packed=packed).resumed_at == 0
    assert refzoo.finetune(base, CHATS, tmp_path / "out.gguf", epochs=1, packed=packed).resumed_at == 1
