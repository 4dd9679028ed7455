"""Goldens of embedders, rerankers and classifiers. The port is transformers' backbone under a head written here."""

import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModel

import refzoo
from helpers import FIXTURES, close, edit_gguf, needs_fixtures
from pooled_mistakes import ENDS_IN_PAD, HEAD_PLANTS, POOLING_PLANTS
from ports import about
from refzoo.tiny_models import random_model, tiny_config, tiny_model

TEXT = "It is what you have"
TASK = "Given a web search query, retrieve relevant passages that answer the query"
PROMPT = f"Instruct: {TASK}\nQuery:"
END = "<|endoftext|>"
ROW = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    f"<Instruct>: Find it\n<Query>: What?\n<Document>: {TEXT}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
INPUTS = {
    "embedder": {"prompt": TEXT, "prompt_name": "query", "dimensions": 16},
    "reranker": {"query": "What?", "document": TEXT, "instruction": "Find it"},
    "classifier": {"prompt": TEXT},
}
TEXTS = {"embedder": PROMPT + TEXT + END, "reranker": ROW, "classifier": TEXT}
RESULTS = {"embedder": "unit", "reranker": "probability", "classifier": "probabilities"}


@cache
def backbone(folder, dtype):
    return AutoModel.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def run_port(folder, kind, text=None, pool=lambda x: x[-1], normed=True, pads=0, masks=True, dtype=torch.float32):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode((text or TEXTS[kind]) + END * pads, add_special_tokens=False).ids
    mask = torch.tensor([[1] * (len(ids) - pads) + [0 if masks else 1] * pads])
    model = backbone(folder, dtype)
    streams = []
    with model.norm.register_forward_pre_hook(lambda _, given: streams.append(given[0][0])):
        states = model(torch.tensor([ids]), attention_mask=mask).last_hidden_state[0]
    pooled = pool(states if normed else streams[0])
    tensors = {"input_ids": ids, "model.layers.1": streams[0], "model.norm": states, "pool": pooled}
    if kind == "embedder":
        return tensors | {"unit": pooled / pooled.norm(), "shortened": pooled[:16] / pooled[:16].norm()}
    if kind == "classifier":
        logits = load_file(folder / "model.safetensors")["score.weight"].to(dtype) @ pooled
        return tensors | {"score": logits, "probabilities": logits.softmax(0)}
    logits = model.embed_tokens.weight[[tokenizer.token_to_id("yes"), tokenizer.token_to_id("no")]] @ pooled
    return tensors | {"score": logits, "probability": (logits[0] - logits[1]).sigmoid()}


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    @cache
    def golden_and_model(kind):
        model = refzoo.load(tiny(kind))
        return refzoo.golden(model, tmp_path_factory.mktemp(kind) / "golden", **INPUTS[kind]), model

    return golden_and_model


@pytest.fixture
def compare(made):
    def report(kind, tensors, *keys):
        golden, model = made(kind)
        return refzoo.compare(golden, {key: tensors[key] for key in keys or tensors}, model)

    return report


@pytest.mark.parametrize("kind", INPUTS)
def test_a_right_port_passes(kind, tiny, made, compare):
    report = compare(kind, run_port(tiny(kind), kind))
    assert (report.passed, report.not_in_golden) == (True, []), report
    assert {"pool", RESULTS[kind]} <= {line["name"] for line in report.tensors}
    assert compare(kind, run_port(tiny(kind), kind, dtype=torch.bfloat16), RESULTS[kind]).passed


def test_a_golden_ends_in_what_the_wrapper_gives(made):
    golden, model = made("embedder")
    close(load_file(golden)["shortened"], model.embed(TEXT, "query", dimensions=16))
    golden, model = made("reranker")
    close(load_file(golden)["probability"], model.rerank("What?", [TEXT], "Find it").float())
    assert about(golden)["inputs"]["prompt"] == ROW
    golden, model = made("classifier")
    close(load_file(golden)["probabilities"], model.classify(TEXT).float())


OTHER_TEXTS = [
    ("embedder", PROMPT + TEXT, "no end token"),
    ("embedder", f"{PROMPT}{TEXT}<|im_end|>", "<|im_end|> appended in place of the end token"),
    ("embedder", f"{PROMPT} {TEXT}{END}", "a space after the prompt's 'Query:'"),
    ("embedder", TEXT + END, "the prompt left out"),
    ("reranker", ROW.replace("\n<Q", "\n\n<Q").replace("\n<D", "\n\n<D"), "doubled newlines between"),
    ("reranker", ROW[:-1], "a missing newline at the prompt's end"),
    ("reranker", ROW.strip(), "missing newlines at the prompt's end"),
    ("reranker", ROW.replace("<Query>: ", "<Query>:"), "no space before the query"),
    ("classifier", f"{TEXT}<|im_end|>", "<|im_end|> appended to the text"),
]


@pytest.mark.parametrize("evidence", ["input_ids", pytest.param("result", marks=pytest.mark.oracle)])
@pytest.mark.parametrize(("kind", "text", "cause"), OTHER_TEXTS, ids=[case[2] for case in OTHER_TEXTS])
def test_other_tokens_are_named(kind, text, cause, evidence, tiny, compare):
    key = RESULTS[kind] if evidence == "result" else evidence
    report = compare(kind, run_port(tiny(kind), kind, text), key)
    assert report.first_failure == key
    assert report.likely_cause.startswith(f"This matches {cause}")


def test_a_missing_row_is_named(tiny, compare):
    tensors = run_port(tiny("embedder"), "embedder", PROMPT + TEXT)
    assert compare("embedder", tensors, "model.layers.1", "unit").likely_cause == "This matches no end token."


def test_unknown_tokens_are_located(tiny, compare):
    tensors = run_port(tiny("classifier"), "classifier", "It was")
    assert "from position 2 the port has the ids" in compare("classifier", tensors).likely_cause
    assert compare("classifier", tensors, "model.norm").likely_cause.startswith("The port ran 4 tokens")
    assert not compare("classifier", run_port(tiny("classifier"), "classifier"), "input_ids").passed


@pytest.mark.parametrize("cause", POOLING_PLANTS)
@pytest.mark.parametrize("kind", [pytest.param("embedder", marks=pytest.mark.oracle), "classifier"])
def test_pooling_mistakes_are_named(kind, cause, tiny, compare):
    tensors = run_port(tiny(kind), kind, **POOLING_PLANTS[cause])
    report = compare(kind, tensors)
    assert report.first_failure == "pool"
    assert cause in report.likely_cause
    if kind == "classifier":
        assert cause in compare(kind, tensors, "probabilities").likely_cause


def test_last_pooling_in_a_model_that_takes_the_mean(tiny, tmp_path):
    model = tiny_model("embedder", pooling="mean")
    golden = refzoo.golden(model, tmp_path / "golden", prompt=TEXT)
    unit = run_port(tiny("embedder"), "embedder", TEXT + END)["unit"]
    assert refzoo.compare(golden, {"unit": unit}, model).likely_cause.startswith("This matches last pooling")


@pytest.mark.parametrize("masks", [True, False])
def test_reading_a_pad_position_is_named(masks, tiny, compare):
    tensors = run_port(tiny("classifier"), "classifier", pads=5, masks=masks)
    assert "reading a pad position, with 5 tokens" in compare("classifier", tensors, "probabilities").likely_cause
    assert "5 tokens of padding" in compare("classifier", tensors, "model.norm").likely_cause


def test_a_text_that_ends_in_the_pad_token(tiny, tmp_path):
    model = tiny_model("classifier", pad_token_id=refzoo.load_tokenizer(tiny("classifier")).token_id(END))
    golden = refzoo.golden(model, tmp_path / "golden", prompt=TEXT + END)
    report = refzoo.compare(golden, run_port(tiny("classifier"), "classifier", TEXT + END), model)
    assert ENDS_IN_PAD in report.likely_cause


@pytest.mark.parametrize("cause", HEAD_PLANTS)
def test_head_mistakes_are_named(cause, tiny, compare):
    kind, key, wrong = HEAD_PLANTS[cause]
    tensors = run_port(tiny(kind), kind)
    last_right = "score" if "the probability" in cause else "pool"
    report = compare(kind, tensors | {key: wrong(tensors)}, last_right, key)
    assert report.first_failure == key
    assert cause in report.likely_cause


@pytest.mark.oracle
def test_one_number_raises_no_false_alarm(tiny, tmp_path):
    model = tiny_model("reranker", template="{query}{document}")
    for number in range(20):
        golden = refzoo.golden(model, tmp_path / "golden", query=TEXT, document=str(number), patterns="probability")
        for dtype in (torch.float32, torch.bfloat16):
            tensors = run_port(tiny("reranker"), "reranker", f"{TEXT}{number}", dtype=dtype)
            refzoo.assert_matches(golden, {"probability": tensors["probability"]}, model=model)


def test_no_cause_is_fitted_to_one_number(tiny, compare):
    tensors = run_port(tiny("reranker"), "reranker") | {"probability": 0.123}
    assert compare("reranker", tensors, "pool", "probability").likely_cause.startswith("No known mistake")


def test_inputs_of_another_task_are_refused(tiny, cli, tmp_path):
    def error(kind, *options):
        return cli("golden", tiny(kind), "-o", tmp_path / "golden", *options).err

    assert "takes --query and --document" in error("reranker", "--query", "q")
    assert "takes no --prompt-name" in error("classifier", "--prompt", "a", "--prompt-name", "query")
    assert "takes no --instruction" in error("qwen3", "--prompt", "a", "--instruction", "b")
    assert not error("reranker", "--query", "q", "--document", "d", "--instruction", "i", "--only", "pool")
    assert cli("compare", tmp_path / "golden", tmp_path / "golden").status == 0


def test_text_goldens_of_a_heads_folder(tiny, tmp_path):
    with pytest.raises(refzoo.RefzooError, match="takes --query"):
        refzoo.golden(tiny("reranker"), tmp_path / "reranker", prompt=TEXT)
    golden = refzoo.golden(tiny("embedder"), tmp_path / "embedder", prompt=TEXT, steps=1, task="text")
    assert refzoo.compare(golden, golden).method == "replay"


def test_end_to_end(tiny, tmp_path):
    folder = shutil.copytree(tiny("classifier"), tmp_path / "model")
    golden = refzoo.golden(folder, tmp_path / "golden", prompt=TEXT)
    shutil.rmtree(folder)
    report = refzoo.compare(golden, run_port(tiny("classifier"), "classifier"))
    assert (report.passed, report.method) == (True, "end to end")
    assert refzoo.compare(golden, {"input_ids": [1, 2]}).likely_cause.startswith("The tokens differ")


def live(file, kind, tmp_path, candidate=None, **options):
    golden = refzoo.golden(file, tmp_path / "golden", **INPUTS[kind], **options)
    return refzoo.compare(golden, candidate or file)


def check_live(file, kind, tmp_path):
    report = live(file, kind, tmp_path)
    assert report.passed, report
    assert report.tensors[-1]["name"] == ("pool" if kind == "embedder" else RESULTS[kind])
    assert "the port's input_ids are the golden's" in report.notes


@pytest.mark.oracle
@pytest.mark.parametrize("quant", ["f32", "q8_0"])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [*((kind, {}) for kind in INPUTS), ("embedder", {"pooling": "mean"}), ("embedder", {"pooling": "first"})],
)
def test_llama_cpp_on_our_files(kind, changes, quant, tmp_path):
    check_live(tiny_model(kind, **changes).save(tmp_path / "model.gguf", quant), kind, tmp_path)


@pytest.mark.oracle
@needs_fixtures
@pytest.mark.parametrize("kind", INPUTS)
def test_llama_cpp_on_the_converters_files(kind, tmp_path):
    check_live(FIXTURES / f"qwen3-family/{kind.replace('embedder', 'embedding')}-f32.gguf", kind, tmp_path)


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore:.*a known fault")
def test_llama_cpp_on_faulty_files(tiny, tmp_path):
    def faulty(keys):
        file = tiny("embedder", "f32")
        return live(file, "embedder", tmp_path, edit_gguf(file, tmp_path / "faulty.gguf", keys))

    assert faulty({"tokenizer.ggml.add_eos_token": False}).likely_cause == "This matches no end token."
    with pytest.raises(refzoo.RefzooError, match="gives no vector"):
        faulty({"qwen3.pooling_type": None})
    plain = refzoo.load(tiny("reranker"), task="text").save(tmp_path / "plain.gguf")
    assert "a missing head: the softmax" in live(plain, "reranker", tmp_path, task="rerank").likely_cause


def test_a_normalised_golden_of_an_embedder_that_does_not_normalise_must_be_made_again(tmp_path):
    config = tiny_config("embedder")
    golden = refzoo.golden(random_model(config, 0), tmp_path / "golden", prompt=TEXT, patterns=["pool", "unit"])
    assert refzoo.compare(golden, golden).passed
    with pytest.raises(refzoo.RefzooError, match=r"unit differs.*make the golden again"):
        refzoo.compare(golden, golden, random_model(replace(config, normalises=False), 0))
