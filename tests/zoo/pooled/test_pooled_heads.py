"""Embedders, rerankers and classifiers as users meet them: batches, limits, faulty files, and what is refused."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import refzoo
from helpers import TEXTS, close, edit_gguf, edit_json, edit_safetensors, outputs
from refzoo.loaders.families import FAMILIES
from refzoo.models.reranker import QWEN_TEMPLATE
from refzoo.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("error")
QWEN3 = FAMILIES["qwen3"].tiny
CALLS = {
    "embedder": lambda model, texts, **options: model.embed(texts, **options),
    "reranker": lambda model, texts, **options: model.rerank("What is it?", texts, **options),
    "classifier": lambda model, texts, **options: model.classify(texts, **options),
}
each_head = pytest.mark.parametrize("head", CALLS)


def refused(pattern):
    return pytest.raises(refzoo.RefzooError, match=pattern)


@each_head
def test_results_keep_the_callers_order_whatever_the_batches(head):
    model, call = tiny_model(head), CALLS[head]
    texts = [f"{'it is ' * length}{length}" for length in (9, 1, 30, 10, 9, 2)]
    alone = torch.stack([call(model, text) for text in texts])
    close(call(model, texts), alone)
    with refzoo.capture(model.module, "pool") as seen, pytest.warns(UserWarning, match="padded on the right"):
        close(call(model, np.array(texts)), alone)
    assert 1 < len(seen["pool"]) < len(texts)
    close(call(model, iter(texts), batch_size=1), alone)
    assert call(model, []).shape == (0, *alone.shape[1:])


@each_head
def test_a_bad_text_is_named_before_any_is_run(head, tiny):
    model, call = refzoo.load(tiny(head), context=300), CALLS[head]
    with refzoo.capture(model.module, "pool") as seen:
        for long in ("é" * 300, "word " * 10**6):
            with refused(r"(text|document) 1: this makes .* tokens, and the model takes 300.*--context"):
                call(model, ["Short", long])
        with refused("1: this must be a string, not None"):
            call(model, ["Short", None])
        with refused("give a list of"):
            call(model, {"text": "Short"})
    assert not any(seen.values())


@each_head
def test_packed_and_half_precision_models_give_float32(head, tiny):
    file = tiny(head, "q8_0")
    expected = outputs(refzoo.load(file))
    close(outputs(refzoo.load(file, packed=True)), expected)
    half = outputs(refzoo.load(file, dtype="bfloat16"))
    assert half.dtype == torch.float32
    assert 0 < (half - expected).abs().max() < 0.1


def test_prompts_and_dimensions():
    model = tiny_model("embedder")
    query = "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery:"
    close(model.embed(TEXTS, "query"), model.embed([query + text for text in TEXTS]))
    close(model.embed(TEXTS, prompt=query), model.embed(TEXTS, "query"))
    whole = model.embed(TEXTS)
    close(model.embed(TEXTS, dimensions=32), whole[:, :32] / whole[:, :32].norm(dim=1, keepdim=True))
    assert model.input_ids("") == [model.tokenizer.token_id("<|endoftext|>")]
    for options, pattern in [
        ({"prompt_name": "Query"}, "the model has query, document"),
        ({"prompt_name": "query", "prompt": ""}, "not both"),
        ({"dimensions": 257}, "have 256"),
        ({"dimensions": 0}, "1 or more"),
    ]:
        with refused(pattern):
            model.embed(TEXTS, **options)


@pytest.mark.parametrize("name", ["folder", "file.gguf"])
@pytest.mark.parametrize(
    ("head", "changes"),
    [
        ("embedder", {"pooling": "mean", "default_dimensions": 40, "max_input_tokens": 200}),
        ("embedder", {"prompts": {"query": "é\n", "document": "", "x": "y"}, "default_prompt_name": "x"}),
        ("reranker", {"template": '{{ 1 }} "\\ {document}\n{instruction}|{query} ', "instruction": "{% é %}"}),
        ("reranker", {"template": "{query}{document}", "instruction": "", "max_input_tokens": 200}),
        ("classifier", {"labels": ("yes", "no"), "pad_token_id": 0, "max_input_tokens": 200}),
    ],
)
def test_every_setting_survives_a_save(head, changes, name, tmp_path):
    model = tiny_model(head, **changes)
    assert refzoo.load(model.save(tmp_path / name)).config == model.config


@pytest.mark.parametrize(
    ("keys", "task", "fault"),
    [
        ({"qwen3.pooling_type": None}, "embedding", "no pooling type"),
        ({"tokenizer.ggml.add_eos_token": None}, None, "appends no end token"),
        ({"tokenizer.ggml.eos_token_id": "<|im_end|>"}, None, r"appends <\|im_end\|>"),
    ],
)
def test_a_faulty_embedding_gguf_is_mended_with_a_warning(keys, task, fault, tiny, tmp_path):
    sound = refzoo.load(tiny("embedder", "f32"))
    keys = {key: value and sound.tokenizer.token_id(value) for key, value in keys.items()}
    foreign = dict.fromkeys(["refzoo.embedding.prompts", "refzoo.embedding.prompt_names"])
    file = edit_gguf(
        tiny("embedder", "f32"), tmp_path / "faulty.gguf", keys | foreign | {"general.name": "Qwen3 Embedding 0.6B"}
    )
    with pytest.warns(UserWarning, match=fault):
        model = refzoo.load(file, task=task)
    close(outputs(model), outputs(sound))
    for name in ("mended", "mended.gguf"):
        close(outputs(refzoo.load(model.save(tmp_path / name))), outputs(sound))


def test_a_language_model_serves_as_an_embedder(tiny):
    language = refzoo.load(tiny("llama"))
    with pytest.warns(UserWarning, match="appends no end token"):
        model = refzoo.load(tiny("llama"), task="embedding")
    last = language.module.model(torch.tensor([language.tokenizer.encode("It is<|endoftext|>")]))[0, -1]
    close(model.embed("It is"), last.detach() / last.norm())


@pytest.mark.parametrize("tied", [True, False])
def test_a_reranker_that_was_converted_as_a_language_model(tied, tiny, tmp_path):
    language = tiny_model("qwen3", tie_word_embeddings=tied)
    language.tokenizer = refzoo.load_tokenizer(tiny("reranker"))
    file = language.save(tmp_path / "Qwen3-Reranker-Q8_0.gguf", "q8_0")
    language = refzoo.load(file)
    with pytest.warns(UserWarning, match=r"no cls\.output\.weight"):
        model = refzoo.load(file, packed=True, task="rerank")
    row = QWEN_TEMPLATE.replace("{instruction}", "Find").replace("{document}", "It").replace("{query}", "{document}")
    yes, no = language.logits(row)[-1, [language.tokenizer.token_id(word) for word in ("yes", "no")]]
    close(model.rerank("{document}", "It", "Find"), (yes - no).double().sigmoid())
    close(outputs(refzoo.load(model.save(tmp_path / "mended.gguf"))), outputs(model), 1e-4)


@pytest.mark.parametrize("labels", [("LABEL_0",), ("No", "Yes")])
def test_a_classifier_serves_as_a_reranker(labels, tmp_path):
    classifier = tiny_model("classifier", labels=labels)
    model = refzoo.load(classifier.save(tmp_path / "seq-cls"), task="rerank")
    row = QWEN_TEMPLATE.format(instruction="Find", query="What?", document="It")
    close(model.rerank("What?", "It", "Find"), classifier.classify(row)[-1])


@pytest.mark.parametrize("head", ["embedder", "reranker"])
def test_the_folder_is_a_language_model_only_with_the_task_text(head, tiny, cli):
    model = refzoo.load(tiny(head))
    assert not hasattr(model, "generate")
    assert refzoo.load_config(tiny(head)) == model.config
    assert refzoo.load_state_dict(tiny(head)).keys() == model.module.state_dict().keys()
    assert "add --task text" in cli("generate", tiny(head), "It is").err
    result = cli("generate", tiny(head), "It is", "--task", "text", "--max-new-tokens", 3, "--json")
    assert json.loads(result.out)["token_ids"] == refzoo.load(tiny(head), task="text").generate("It is", 3).token_ids


def test_a_folder_takes_the_kind_of_the_model_that_was_saved_last(tmp_path):
    for name in ("embedder", "reranker", "classifier", "embedder", "qwen3"):
        model = tiny_model(name)
        assert refzoo.load(model.save(tmp_path / "out")).config == model.config


def test_an_embedder_needs_no_language_head(folder):
    untied = folder("embedder")
    edit_json(untied / "config.json", tie_word_embeddings=False)
    expected = outputs(refzoo.load(untied))
    assert refzoo.load_state_dict(untied).keys() == refzoo.load(untied).module.state_dict().keys()
    edit_safetensors(untied / "model.safetensors", lambda tensors: tensors.update({"lm_head.weight": torch.ones(1)}))
    close(outputs(refzoo.load(untied)), expected)
    assert refzoo.inspect(untied)["skipped"] == {"the language head": 1}


@pytest.mark.parametrize(
    ("head", "file", "changes", "pattern"),
    [
        ("embedder", "1_Pooling/config.json", {"pooling_mode": "max"}, "pooling max"),
        ("embedder", "1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "lasttoken and mean"),
        ("embedder", "1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        ("embedder", "sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("embedder", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "default prompt"),
        ("reranker", "1_LogitScore/config.json", {"true_token_id": 512}, "no row 512"),
        ("classifier", "config.json", {"id2label": {"0": "a", "1": "b"}}, "misshapen"),
        ("classifier", "config.json", {"id2label": {"1": "a", "2": "b", "3": "c"}}, r"id2label\.0"),
        ("classifier", "config.json", {"architectures": ["Qwen3ForTokenClassification"]}, "labels each token"),
    ],
)
def test_settings_that_refzoo_does_not_have_are_refused(head, file, changes, pattern, folder):
    path = folder(head)
    edit_json(path / file, **changes)
    with refused(pattern):
        refzoo.load(path)


def test_further_modules_and_templates_that_edit_are_refused(folder):
    embedder, reranker = folder("embedder"), folder("reranker")
    modules = json.loads((embedder / "modules.json").read_text())
    modules.insert(2, {"path": "2_Dense", "type": "sentence_transformers.models.Dense"})
    (embedder / "modules.json").write_text(json.dumps(modules))
    with refused("lists Transformer, Pooling, Dense, Normalize"):
        refzoo.load(embedder)
    (reranker / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    with refused("changes the query or the document"):
        refzoo.load(reranker)


@pytest.mark.parametrize(
    ("architecture", "task", "pattern"),
    [
        ("classifier", "text", "cannot be opened for text"),
        ("classifier", "rerank", "this classifier has negative"),
        ("decision2", "embedding", "cannot be opened for embedding"),
        ("qwen3", "rerank", "this vocabulary lacks one"),
        ("qwen3", "ranking", "must be one of"),
    ],
)
def test_a_task_that_the_file_cannot_serve_is_refused(architecture, task, pattern, tiny):
    with refused(pattern):
        refzoo.load(tiny(architecture), task=task)


@pytest.mark.parametrize(
    ("architecture", "changes", "lost"),
    [
        ("qwen3", {"sliding_window": 7}, "sliding window of 7"),
        ("qwen3_moe", {"norm_topk_prob": False}, "not normalised"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "dense layers"),
        ("classifier", {"labels": ("only",)}, "a single label"),
        ("classifier", {"problem_type": "multi_label_classification"}, "multi_label"),
        ("reranker", {"backbone": FAMILIES["llama"].tiny}, "does not run on a llama model"),
        ("embedder", {"backbone": replace(QWEN3, sliding_window=7)}, "sliding window"),
        ("embedder", {"uses_chat_template": True}, "chat template"),
    ],
)
def test_a_gguf_that_would_lose_the_maths_is_refused(architecture, changes, lost, tmp_path, cli):
    model = tiny_model(architecture, **changes)
    result = cli("convert", model.save(tmp_path / "folder"), tmp_path / "out.gguf")
    assert result.status == 2
    assert lost in result.err
    assert "save a folder" in result.err
    assert not (tmp_path / "out.gguf").exists()


def test_a_regression_model_says_that_it_gives_no_probabilities():
    model = tiny_model("classifier", problem_type="regression")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        close(model.classify(TEXTS), model.logits(TEXTS))
    assert "not probabilities" in str(said[0].message)


@pytest.mark.parametrize("head", ["embedder", "reranker"])
def test_the_parts_of_such_a_folder_still_build_its_language_model(head, tiny):
    module = refzoo.models.Qwen3(refzoo.load_config(tiny(head), task="text"))
    module.load_state_dict(refzoo.load_state_dict(tiny(head), task="text"))
    close(module(torch.tensor([[1, 2]]))[0], refzoo.load(tiny(head), task="text").logits([1, 2]))
    model = refzoo.load(tiny(head))
    assert refzoo.load_config(tiny(head), task=model.task) == model.config
    with refused("may have lost its language head"):
        refzoo.load(tiny(head, "f32"), task="text")


@pytest.mark.parametrize("head", ["embedder", "decision2"])
def test_a_chosen_context_does_not_go_into_a_save(head, tmp_path):
    folder = tiny_model(head, max_input_tokens=20).save(tmp_path / "first")
    model = refzoo.load(folder, context=300)
    assert model.config.context == 300
    assert refzoo.load(model.save(tmp_path / "second")).config.context == 20


def test_special_tokens_that_are_split_stay_so_in_a_gguf(tmp_path):
    model = tiny_model("embedder")
    model.tokenizer.backend.encode_special_tokens = True
    with pytest.warns(UserWarning, match="split_special_tokens"):
        file = model.save(tmp_path / "model.gguf")
    assert refzoo.load(file).input_ids("a<|im_end|>") == model.input_ids("a<|im_end|>")
