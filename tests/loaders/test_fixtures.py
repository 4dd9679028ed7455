"""Checkpoints and expected outputs that other programs wrote. Skipped where that folder is absent."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import refzoo
from helpers import DEVICES, FIXTURES, cases, close, needs_fixtures, same_json
from media import write_audio
from refzoo.loaders.tokenizers.embedding_end import fix_end_token
from refzoo.loaders.weights import skeleton
from refzoo.models import EmbedderConfig, RerankerConfig
from refzoo.tiny_models import tiny_model
from systemone import template_rows

pytestmark = needs_fixtures
COHERE = FIXTURES / "cohere"
DECISION_FILES = ["package", "model-f32.gguf", "model-publisher-f32.gguf"]
DUMP_NAMES = {
    "enc.pre_encode.out": "model.encoder.subsampling",
    "enc.pos_emb": "model.encoder.encode_positions",
    "enc.block.0.out": "model.encoder.layers.0",
    "enc.block.1.out": "model.encoder.layers.1",
    "enc.final": "model.encoder",
    "enc_dec_proj.out": "model.decoder.proj",
    "dec.token_emb": "model.decoder.embed_tokens",
    "dec.pos_emb": "model.decoder.pos_emb",
    "dec.embed_norm": "model.decoder.embedding_layernorm",
    "dec.block.0.out": "model.decoder.layers.0",
    "dec.block.1.out": "model.decoder.layers.1",
    "dec.out_before_head": "model.decoder.norm",
    "dec.logits_raw": "proj_out",
    "enc.mel.in": "front_end",
}
load = cache(refzoo.load)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", cases("qwen3/cases.json"))
def test_qwen3(case, device):
    model = load(FIXTURES / "qwen3" / case["model"], device)
    result = (model.chat if case["chat"] else model.generate)(case["prompt"], 24)
    assert (result.prompt_ids, result.token_ids) == (case["prompt_ids"], case["token_ids"])
    close(
        model.logits(result.prompt_ids)[-1],
        load_file(FIXTURES / "qwen3/logits.safetensors")[case["first_logits"]],
        1e-4,
    )


def test_qwens_vocabulary():
    tokenizer = refzoo.load_tokenizer(FIXTURES / "qwen3/vocabulary.gguf")
    for case in cases("qwen3/vocabulary-cases.json"):
        assert tokenizer.encode(case["text"]) == case["ids"]
    assert set(tokenizer.end_ids) >= {151643, 151645}
    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.chat_prompt(chat) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.chat_prompt(chat, enable_thinking=False).endswith("assistant\n<think>\n\n</think>\n\n")


def test_the_heads_rows_have_the_published_lengths_in_qwens_vocabulary():
    tokenizer = refzoo.load_tokenizer(FIXTURES / "qwen3/vocabulary.gguf")
    backbone = replace(tiny_model("qwen3").config, vocab_size=len(tokenizer))
    reranker = refzoo.RerankModel(skeleton(RerankerConfig(backbone=backbone)), tokenizer)
    assert len(reranker.input_ids("What is the capital of China?", "The capital of China is Beijing.")) == 85
    with pytest.warns(UserWarning, match="appends no end token"):
        fix_end_token(tokenizer)
    embedder = refzoo.EmbeddingModel(skeleton(EmbedderConfig(backbone=backbone)), tokenizer)
    ids = embedder.input_ids("What is the capital of China?", "query")
    assert (len(ids), ids[-1]) == (27, 151643)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("file", DECISION_FILES)
@pytest.mark.parametrize("case", cases("decision2/cases.json"), ids=lambda case: case["name"])
def test_decisions(case, file, device):
    model = load(FIXTURES / "decision2" / file, device)
    if case.get("scope") == "request":
        with pytest.raises(refzoo.RefzooError):
            model.system_one(**case["request"])
    elif "error" in case:
        assert "invalid_question" in [
            answer.get("error") for answer in model.system_one(**case["request"])["answers"].values()
        ]
    else:
        same_json(model.system_one(**case["request"]), case["response"])
        rows = model.rows(**case["request"])
        assert {key: row._asdict() | {"query_row": row.query_row} for key, row in rows.items()} == case["tokens"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("file", ["hub", "model-bf16.gguf", "model-q8_0.gguf"])
@pytest.mark.parametrize("case", cases("cohere/cases.json"), ids=lambda case: case["name"])
def test_transcripts(case, file, device):
    result = load(COHERE / file, device).transcribe(COHERE / case["audio"], case["language"], case["punctuation"])
    assert (result.prompt_ids, result.token_ids, result.text) == (case["prompt_ids"], case["token_ids"], case["text"])
    if "chunks" in case:
        found = [(round(chunk.start * 16000), round(chunk.end * 16000), chunk.text) for chunk in result.chunks]
        assert found == [(chunk["start"], chunk["end"], chunk["text"]) for chunk in case["chunks"]]


@pytest.mark.parametrize("file", ["hub", "model-bf16.gguf"])
@pytest.mark.parametrize(("clip", "expected", "rows"), [("fox", "expected", None), ("kettle", "expected-masked", 30)])
def test_cohere_tensors(file, clip, expected, rows):
    model = load(COHERE / file)
    with refzoo.capture(model.module, DUMP_NAMES.values()) as seen:
        memory = model.module.encode(torch.from_numpy(refzoo.read_audio(COHERE / f"audio/{clip}.wav"))[None])
        model.module(torch.tensor([model.prompt_ids()]), memory)
    for name, tensor in load_file(COHERE / f"{expected}.safetensors").items():
        close(seen[DUMP_NAMES[name]][0][0, :rows], (tensor.T if name == "enc.mel.in" else tensor)[:rows], 1e-4)


@pytest.mark.parametrize("file", ["hub", "model-bf16.gguf"])
def test_the_cohere_decoder_alone(file):
    model, expected = refzoo.load(COHERE / file, encoder=False), load_file(COHERE / "expected.safetensors")
    assert not any(name.startswith("model.encoder") for name in model.module.state_dict())
    close(
        model.module(torch.tensor([model.prompt_ids()]), expected["enc_dec_proj.out"][None])[0],
        expected["dec.logits_raw"],
        1e-4,
    )


def test_cohere_tokenizers_agree():
    hub, rebuilt = (refzoo.load_tokenizer(COHERE / file) for file in ("hub", "model-bf16.gguf"))
    for text in [case["text"] for case in cases("cohere/cases.json")] + ["<|en|> typed", "ﬁne\tprint"]:
        assert rebuilt.encode(text) == hub.encode(text)


def test_stereo_flac_gives_the_same_text(tmp_path):
    for case in cases("cohere/cases.json"):
        copy = write_audio(tmp_path / "copy.flac", refzoo.read_audio(COHERE / case["audio"]), 44_100, "stereo")
        assert load(COHERE / "hub").transcribe(copy, case["language"], case["punctuation"]).text == case["text"]


def test_our_systemone_template_gives_the_servers_tokens():
    tokenizer = refzoo.load_tokenizer(FIXTURES / "decision2/package")
    for case in filter(lambda case: "tokens" in case, cases("decision2/cases.json")):
        assert template_rows(case["request"], tokenizer) == case["tokens"]
