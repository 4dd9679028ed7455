"""Experts, windows, LongRoPE, Qwen2 and the heads, against transformers and sentence-transformers on seeded weights."""

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import refzoo
from helpers import DEVICES, close, edit_json
from refzoo.loaders.tokenizers.tokenizer_folder import write_tokenizer
from refzoo.models.reranker import QWEN_TEMPLATE
from refzoo.tiny_models import randomise, tiny_model
from refzoo.tiny_tokenizers import tiny_embedding_tokenizer, tiny_rerank_tokenizer

SIZES = {
    "vocab_size": 512,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
# The linear layers magnify float32's rounding, so test_qwen3_5.py compares them in its own way.
ATTENDING = {"layer_types": ["full_attention"] * 4}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 700.0,
    "short_factor": [1.0, 1.1, 1.3, 1.2],
    "long_factor": [1.0, 2.0, 5.0, 9.0],
}
CONFIGS = {
    "experts": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 16}),
    "mixed experts": ("Qwen3Moe", EXPERTS | WINDOW | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    "shared expert": ("Qwen3_5MoeText", EXPERTS | ATTENDING | {"head_dim": 32, "shared_expert_intermediate_size": 24}),
    "qwen2": ("Qwen2", {"sliding_window": 5, "tie_word_embeddings": True}),
    "late windows": ("Qwen2", WINDOW | {"max_window_layers": 1}),
    "listed windows": ("Qwen3", WINDOW | {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    "mistral": ("Mistral", {"sliding_window": 9, "head_dim": 12}),
    "short factors": ("Llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 64}}),
    "long factors": ("Llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 32}}),
}
IDS = torch.randint(400, (2, 40), generator=torch.Generator().manual_seed(0))
TEXTS = [
    "It is what you have.",
    "Über 東京, and a longer text to be padded against.",
    " x ",
    "a<|endoftext|>",
]


def seeded(auto_class, kind, folder, tokenizer, save_options=None, **keys):
    theirs = auto_class.from_config(getattr(transformers, f"{kind}Config")(**SIZES | keys)).eval()
    randomise(torch.nn.ParameterDict({name.replace(".", "_"): p for name, p in theirs.named_parameters()}), 1)
    with torch.no_grad():
        for weight in theirs.parameters():
            if weight.ndim == 3 and weight.shape[1] > 1:  # `randomise` takes a stack of experts for one wide matrix.
                weight *= weight.shape[1] ** 0.5
    theirs.save_pretrained(folder, **save_options or {})
    write_tokenizer(tokenizer, folder)
    return theirs


def their_gradients(theirs):
    """By our names: transformers holds each layer's experts in two stacks."""
    gradients = {}
    for name, weight in theirs.named_parameters():
        path, _, leaf = name.rpartition(".")
        if not path.endswith(".experts"):
            gradients[name] = weight.grad
            continue
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, stacked in enumerate(weight.grad):
            for part, gradient in zip(parts, stacked.chunk(len(parts)), strict=True):
                gradients[f"{path}.{expert}.{part}.weight"] = gradient
    return gradients


def same_gradients(ours, theirs, outputs):
    for output in outputs:
        output.log_softmax(-1)[..., 1].mean().backward()
    expected = their_gradients(theirs)
    for name, weight in ours.named_parameters():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad  # No token chose that expert.
        close(gradient, expected[name], 1e-5 * max(1.0, float(expected[name].abs().max())))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CONFIGS)
def test_backbones(name, device, tmp_path):
    kind, keys = CONFIGS[name]
    stacks = {"save_original_format": name != "mixed experts"}
    theirs = seeded(AutoModelForCausalLM, kind, tmp_path / "theirs", tiny_rerank_tokenizer(), stacks, **keys).to(device)
    model = refzoo.load(tmp_path / "theirs", device, context=IDS.shape[1])
    ids = IDS.to(device)
    logits = model.module(ids), theirs(ids).logits
    close(*logits, 1e-4)
    same_gradients(model.module, theirs, logits)

    again, report = AutoModelForCausalLM.from_pretrained(model.save(tmp_path / "ours"), output_loading_info=True)
    assert not any(report.values())
    close(again(IDS).logits, logits[1], 1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("listed windows", {"id2label": {0: "b", 1: "a", 2: "Ç"}}),
        ("experts", {}),
        ("mistral", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        ("qwen2", {"num_labels": 1}),
    ],
)
def test_classifiers(name, head, device, tmp_path):
    kind, keys = CONFIGS[name]
    tokenizer = tiny_rerank_tokenizer()
    pad = tokenizer.token_id("<|endoftext|>")
    theirs = seeded(
        AutoModelForSequenceClassification, kind, tmp_path / "theirs", tokenizer, **keys, **head, pad_token_id=pad
    )
    model = refzoo.load(tmp_path / "theirs", device)
    for folder in (tmp_path / "theirs", model.save(tmp_path / "ours")):
        pipeline = transformers.pipeline("text-classification", str(folder), top_k=None, device="cpu")
        scores = [{entry["label"]: entry["score"] for entry in entries} for entries in pipeline(TEXTS)]
        close(model.classify(TEXTS).float(), torch.tensor([[row[label] for label in model.labels] for row in scores]))
    if len(model.labels) > 1:
        same_gradients(model.module, theirs.to(device), [model.module(IDS.to(device)), theirs(IDS.to(device)).logits])


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "pooling", "has_template"),
    [
        ("listed windows", "lasttoken", False),
        ("experts", "mean", False),
        ("mistral", "cls", False),
        ("qwen2", "lasttoken", True),
    ],
)
def test_embedders(name, pooling, has_template, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    kind, keys = CONFIGS[name]
    tokenizer = tiny_embedding_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    seeded(AutoModel, kind, tmp_path / "backbone", tokenizer, **keys)
    modules = [Transformer(str(tmp_path / "backbone")), Pooling(48, pooling), Normalize()]
    prompts = {"query": "Find:", "document": "Found: "}
    theirs = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="document", device="cpu")
    theirs.save(str(tmp_path / "theirs"), create_model_card=False)
    model = refzoo.load(tmp_path / "theirs")
    assert model.config.uses_chat_template == has_template

    for peer in (theirs, SentenceTransformer(str(model.save(tmp_path / "ours")), device="cpu")):
        for options in ({}, {"prompt_name": "query"}, {"prompt": "{Own} "}):
            close(model.embed(TEXTS, **options), peer.encode(TEXTS, **options, convert_to_tensor=True))
        cut = peer.encode(TEXTS, truncate_dim=20, normalize_embeddings=True, convert_to_tensor=True)
        close(model.embed(TEXTS, dimensions=20), cut)


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore:a reranker keeps only")
@pytest.mark.parametrize("tied", [True, False])
def test_rerankers(tied, tmp_path):
    from sentence_transformers import CrossEncoder

    tokenizer = tiny_rerank_tokenizer()
    theirs = seeded(AutoModelForCausalLM, "Qwen3", tmp_path / "plain", tokenizer, head_dim=8, tie_word_embeddings=tied)
    model = refzoo.load(tmp_path / "plain", task="rerank")
    row = QWEN_TEMPLATE.format(instruction="Find it", query="What?", document=TEXTS[1])
    last = theirs(torch.tensor([tokenizer.encode(row)])).logits[0, -1].detach()
    close(
        model.answer_logits("What?", TEXTS[1], "Find it"), last[[tokenizer.token_id("yes"), tokenizer.token_id("no")]]
    )

    peer = CrossEncoder(str(model.save(tmp_path / "ours")), device="cpu")
    for instruction in (None, "Find {query} {{ 1 }}"):
        margins = peer.predict(
            [("What {document}?", text) for text in TEXTS], prompt=instruction, convert_to_tensor=True
        )
        close(model.rerank("What {document}?", TEXTS, instruction), margins.double().sigmoid())

    peer.save(str(tmp_path / "theirs"), create_model_card=False)
    edit_json(tmp_path / "theirs/config_sentence_transformers.json", default_prompt_name=None)
    close(refzoo.load(tmp_path / "theirs").rerank("What?", TEXTS), model.rerank("What?", TEXTS))


@pytest.mark.parametrize("backbone", ["qwen3_5", "llama"])
def test_transformers_runs_a_head_that_we_put_on_another_backbone(backbone, tmp_path):
    model = tiny_model("classifier", backbone=tiny_model(backbone).config)
    folder = model.save(tmp_path / "ours")
    theirs, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    close(model.module(IDS[:1]), theirs(IDS[:1]).logits, 1e-4)
