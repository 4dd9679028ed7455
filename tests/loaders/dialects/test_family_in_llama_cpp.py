"""llama.cpp runs our GGUFs of the Qwen3 family with our results, and its converter reads our folders."""

import copy
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import refzoo
from helpers import TEXTS, close, outputs
from oracles import HOME, run
from refzoo.loaders.families import FAMILIES
from refzoo.models.reranker import filled
from refzoo.ops import LongRope, RopeConfig
from refzoo.tiny_models import tiny_model

pytestmark = pytest.mark.oracle
LONGROPE = RopeConfig(longrope=LongRope((1.25,) * 32, tuple(range(1, 33)), original_context=256, magnitude=1.2))


def llama(file, **options):
    from llama_cpp import GGML_TYPE_F32, Llama  # `make test` collects this file without it.

    exact = {"type_k": GGML_TYPE_F32, "type_v": GGML_TYPE_F32, "flash_attn": False}
    return closing(Llama(str(file), n_threads=1, n_threads_batch=1, verbose=False, **exact, **options))


def exact_logits_and_noise(module, ids):
    """The logits in float64, and how far float32 falls from them. A step in each weight's last bit rounds anew."""
    ids = torch.tensor([ids])
    exact = copy.deepcopy(module).double()(ids)[0].detach()
    generator = torch.Generator().manual_seed(0)
    errors = []
    for _ in range(8):
        weights = {
            name: weight.detach() * (1 + 2**-23 * torch.randn(weight.shape, generator=generator))
            for name, weight in module.named_parameters()
        }
        errors.append(float((torch.func.functional_call(module, weights, ids)[0] - exact).abs().max()))
    assert max(errors) < 1e-3  # More would be a flipped choice of an expert, and no rounding.
    return exact, max(errors)


@pytest.mark.parametrize(
    ("architecture", "changes", "context"),
    [
        ("qwen3_moe", {}, 256),
        ("qwen3_5_moe", {}, 256),
        ("qwen2", {}, 256),
        ("mistral", {"sliding_window": None}, 256),
        ("llama", {"rope": LONGROPE}, 256),
        ("llama", {"rope": LONGROPE}, 512),
    ],
)
def test_language_models(architecture, changes, context, tmp_path):
    model = tiny_model(architecture, **changes)
    ours = refzoo.load(model.save(tmp_path / "folder"), context=context)
    ids = model.tokenizer.encode(TEXTS[0])
    with llama(model.save(tmp_path / "ours.gguf"), n_ctx=context, logits_all=True) as theirs:
        theirs.eval(ids)
        found = torch.from_numpy(theirs.scores[: len(ids)].copy())
    exact, noise = exact_logits_and_noise(ours.module, ids)
    close(found.double(), exact, 4 * noise)


@pytest.mark.parametrize(("backbone", "pooling"), [("qwen3", "last"), ("qwen2", "mean"), ("qwen3_moe", "first")])
def test_embedders(backbone, pooling, tmp_path):
    model = tiny_model("embedder", backbone=FAMILIES[backbone].tiny, pooling=pooling)
    with llama(model.save(tmp_path / "ours.gguf"), embedding=True) as theirs:
        vectors = [theirs.embed(text, normalize=True) for text in TEXTS]
    close(torch.tensor(vectors), model.embed(TEXTS))


def ranked(theirs, text, labels):
    from llama_cpp import llama_get_embeddings_seq

    ids = theirs.tokenize(text.encode(), add_bos=False, special=True)
    theirs._ctx.kv_cache_clear()
    theirs._batch.reset()
    theirs._batch.add_sequence(ids, 0, True)
    theirs._ctx.decode(theirs._batch)
    return llama_get_embeddings_seq(theirs._ctx.ctx, 0)[:labels]


def test_a_classifier(tiny):
    with llama(tiny("classifier", "f32"), embedding=True) as theirs:
        probabilities = [ranked(theirs, text, 3) for text in TEXTS]
    close(torch.tensor(probabilities), refzoo.load(tiny("classifier")).classify(TEXTS).float())


@pytest.mark.filterwarnings("ignore:.*may do harm")
def test_a_calibrated_classifier(tiny, tmp_path):
    model = refzoo.load(tiny("classifier"))
    expected = (model.logits(TEXTS) / 3).softmax(-1)
    labels = [dict(zip(model.labels, shares, strict=True)) for shares in expected.tolist()]
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    with llama(refzoo.calibrate(model, rows, tmp_path / "out.gguf").output, embedding=True) as theirs:
        close(torch.tensor([ranked(theirs, text, 3) for text in TEXTS]), expected)


def test_a_reranker(tiny):
    with llama(tiny("reranker", "f32"), embedding=True) as theirs:
        template = theirs.metadata["tokenizer.chat_template.rerank"]
        scores = [ranked(theirs, filled(template, {"query": "What?", "document": text}), 2)[0] for text in TEXTS]
    close(torch.tensor(scores), refzoo.load(tiny("reranker")).rerank("What?", TEXTS).float())


@pytest.mark.parametrize(("architecture", "family"), [("qwen3_moe", "qwen3_moe"), ("embedder", "qwen3")])
def test_the_converter_reads_our_folders(architecture, family, smol, tmp_path):
    """The converter knows only published tokenizers, so the model gets SmolLM2's. It writes no pooling for experts."""
    backbone = replace(FAMILIES[family].tiny, vocab_size=len(smol.tokenizer), num_hidden_layers=1)
    changes = {"backbone": backbone, "pooling": "mean"} if architecture == "embedder" else vars(backbone)
    model = tiny_model(architecture, **changes)
    model.tokenizer = smol.tokenizer
    folder, file = model.save(tmp_path / "ours"), tmp_path / "theirs.gguf"
    run(sys.executable, HOME / "source/convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", file)
    assert torch.equal(outputs(refzoo.load(file)), outputs(model))
