"""Ids and end tokens against llama.cpp's own."""

import random
import unicodedata
from contextlib import contextmanager

import pytest

import refzoo
from oracles import HOME
from refzoo.loaders.tokenizers.end_tokens import END_TEXTS, FILL_IN_TEXTS
from refzoo.loaders.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from refzoo.tiny_models import tiny_model
from vocabularies import AWKWARD, write_vocabulary

pytestmark = pytest.mark.oracle
MODELS = HOME / "source/models"
RECORDED = "command-r deepseek-coder deepseek-llm gpt-2 llama-bpe llama-spm mpt qwen2 qwen35 refact starcoder"


@contextmanager
def llama_vocabulary(path):
    from llama_cpp import _internals, llama_model_default_params

    parameters = llama_model_default_params()
    parameters.vocab_only = True
    model = _internals.LlamaModel(path_model=str(path), params=parameters, verbose=False)
    yield model
    model.close()


def llama_ends(path):
    from llama_cpp import llama_vocab_is_eog

    with llama_vocabulary(path) as model:
        return {token for token in range(model.n_vocab()) if llama_vocab_is_eog(model.vocab, token)}


def assert_same_ids(path):
    seeded = random.Random(0)
    shuffled = ["".join(seeded.choices("".join(AWKWARD), k=60)) for _ in range(100)]
    ours = refzoo.load_tokenizer(path)
    with llama_vocabulary(path) as theirs:
        for text in [*AWKWARD, *shuffled]:
            text = unicodedata.normalize("NFC", text)  # llama.cpp leaves this to the caller.
            assert ours.encode(text) == theirs.tokenize(text.encode(), add_bos=True, special=True), repr(text)


@pytest.mark.parametrize("name", RECORDED.split())
def test_a_published_vocabulary_gives_the_recorded_ids_and_ends(name):
    path = MODELS / f"ggml-vocab-{name}.gguf"
    tokenizer = refzoo.load_tokenizer(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    if name == "qwen35":
        tokenizer.backend.normalizer = None  # One text is not in NFC, which Qwen applies and llama.cpp does not.
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert set(tokenizer.end_ids) == llama_ends(path)
    assert_same_ids(path)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_name_splits_as_llama_cpp_does(tmp_path, name):
    unmerged_words = ["Ġtwo", "tabs"]
    assert_same_ids(write_vocabulary(tmp_path / "v.gguf", normal=unmerged_words, pre=name, merging=True))


@pytest.mark.parametrize(
    "vocabulary",
    [
        {"added": END_TEXTS},
        {"normal": ["<|end|>", "</s>", "<|file_sep|>", "<|user|>"]},
        {"added": ["<|end|>", "<|calls|>", "<|flush|>"], "eot_token_id": "<|end|>"},
        {"added": ["<|end|>", "<|return|>"]},
        {"added": ["</s>", "<|plamo:eos|>"], "eos_token_id": "<|plamo:eos|>"},
        {"added": ["<|fim_pad|>", "<x>", "<y>"], "fim_pad_token_id": "<x>", "fim_pre_token_id": "<y>"},
        {"added": ["<x>", "<y>", "<z>"], "eot_token_id": "<x>", "eom_token_id": "<y>", "fim_sep_token_id": "<z>"},
        *({"added": [text]} for texts in FILL_IN_TEXTS.values() for text in texts),
    ],
)
def test_the_end_tokens_are_llama_cpps(tmp_path, vocabulary):
    path = write_vocabulary(tmp_path / "v.gguf", **vocabulary)
    assert set(refzoo.load_tokenizer(path).end_ids) == llama_ends(path)


def test_both_stop_at_the_same_tokens_of_a_file_that_we_wrote(tmp_path):
    model = tiny_model("qwen3")
    model.tokenizer.backend.add_special_tokens(["<|end|>", "<|repo_name|>", "<done>"])
    model.tokenizer.end_ids += (model.tokenizer.token_id("<done>"),)
    path = model.save(tmp_path / "m.gguf")
    assert set(refzoo.load_tokenizer(path).end_ids) == llama_ends(path)
    assert len(llama_ends(path)) == 5
