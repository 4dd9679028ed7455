"""`as_transformers`: the view's forward and `generate`, and saving what peft has put into the live module."""

import copy
import gc
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.nn import functional as F

import refzoo
from helpers import close, nmse
from refzoo import RefzooError
from refzoo.loaders.families import FAMILIES
from refzoo.watching import is_hooked
from training_data import CHATS

pytestmark = pytest.mark.filterwarnings("ignore:Could not find a config file", "ignore:Model has `tie_word")
PROMPTS = ["It was on the table, as you can", "a", "What is that for?"]
IDS = torch.randint(300, (2, 9), generator=torch.Generator().manual_seed(0))


def generated(model, **options):
    view, tokenizer = model.as_transformers()
    batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    rows = view.generate(**batch, max_new_tokens=8, **options)[:, batch.input_ids.shape[1] :]
    return [until_end(row, model) for row in rows.tolist()]


def until_end(row, model):
    return row[: next((place + 1 for place, token in enumerate(row) if token in model.tokenizer.end_ids), None)]


def greedy(model):
    return [model.generate(prompt, 8).token_ids for prompt in PROMPTS]


def at_prompt_end(x, site):
    return x + 9 * site.last_prompt_token[..., None] * torch.arange(x.shape[-1]).cos()


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_with_left_padding_is_our_greedy_decoding(family):
    model = refzoo.tiny_model(family, **({"sliding_window": 4} if family == "mistral" else {}))
    assert generated(model) == greedy(model)


def test_generate_on_packed_weights(tiny):
    model = refzoo.load(tiny("qwen3", "q4_0"), packed=True)
    assert generated(model) == greedy(model)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"prefill_chunk_size": 4}])
def test_generate_under_a_patch(options):
    model = refzoo.tiny_model("qwen3_5")
    plain = greedy(model)
    changes = {"model.layers.0": at_prompt_end, "model.norm": lambda x, site: x * (2 + site.positions[..., None]).cos()}
    with refzoo.patch(model.module, changes):
        assert generated(model, **options) == greedy(model) != plain


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_beam_search_reorders_the_cache(family):
    model = refzoo.tiny_model(family)
    assert generated(model, num_beams=3) == generated(model, num_beams=3, use_cache=False) != greedy(model)


def test_assisted_decoding_needs_a_cache_that_rewinds():
    view, assistant = (refzoo.tiny_model("qwen3", seed).as_transformers()[0] for seed in (0, 1))
    recurrent, _ = refzoo.tiny_model("qwen3_5").as_transformers()
    expected = view.generate(IDS[:1], max_new_tokens=8)
    assert torch.equal(view.generate(IDS[:1], max_new_tokens=8, assistant_model=assistant), expected)
    with pytest.raises(RefzooError, match="assisted decoding"):
        recurrent.generate(IDS[:1], max_new_tokens=8, prompt_lookup_num_tokens=2)


def test_the_view_is_the_live_module():
    model = refzoo.tiny_model("qwen3")
    before = model.logits(IDS[0])
    view, tokenizer = model.as_transformers()
    assert dict(view.named_modules()) == dict(model.module.named_modules()) | {"": view}
    assert view.generation_config.eos_token_id == list(model.tokenizer.end_ids)
    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == model.chat_ids(chat)
    start = view(IDS[:1, :5], logits_to_keep=2)
    close(start.logits[0], before[3:5])
    close(view(IDS[:1, 5:], past_key_values=start.cache).logits[0], before[5:])
    with model.module.register_forward_hook(lambda module, inputs, logits: -logits):
        close(view(IDS).logits[0], -before)


def test_a_copy_is_apart_and_no_folder_is_left():
    view, _ = refzoo.tiny_model("qwen3").as_transformers()
    twin = copy.deepcopy(view)
    twin.lm_head.weight.data.zero_()
    reference = transformers.AutoModelForCausalLM.from_pretrained(twin.config.name_or_path)
    assert view(IDS).logits.any()
    assert not twin(IDS).logits.any()
    assert not reference(IDS).logits.any()
    folder = Path(twin.config.name_or_path)
    del twin
    gc.collect()
    assert not folder.exists()


def test_the_loss_and_its_gradients_under_padding_a_patch_and_checkpointing():
    model = refzoo.tiny_model("qwen3_5_moe")
    view, _ = model.as_transformers()
    weight = model.module.model.embed_tokens.weight
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 7 + [0] * 2])
    labels = IDS.masked_fill((mask == 0) | (mask.cumsum(1) <= 2), -100)  # Each prompt has two tokens.

    def at_second(x, site):
        return x + 9 * (site.positions == 1)[..., None] * torch.arange(x.shape[-1]).cos()

    with refzoo.patch(model.module, {"model.layers.0.mlp": at_second}):
        rows = [row[real.bool()] for row, real in zip(IDS, mask, strict=True)]
        expected = sum(F.cross_entropy(model.module(row[None])[0, 1:-1], row[2:], reduction="sum") for row in rows) / 20
    view.train().activation_checkpointing_enable()
    with refzoo.patch(model.module, {"model.layers.0.mlp": at_prompt_end}):
        with refzoo.capture(model.module, "model.layers.0.mlp.gate") as seen:
            loss = view(IDS, mask, labels=labels, num_items_in_batch=20).loss
            (gradient,) = torch.autograd.grad(loss, weight)
        with pytest.raises(RefzooError, match="no one last prompt token"):
            view(IDS, labels=IDS)
    assert len(seen["model.layers.0.mlp.gate"]) == 2
    close(loss, expected)
    assert nmse(gradient, torch.autograd.grad(expected, weight)[0]) < 1e-9
    assert not is_hooked(model.module)


REFUSED = {
    "inputs_embeds": lambda view: view(inputs_embeds=torch.ones(1, 2, view.config.hidden_size)),
    "output_attentions": lambda view: view.generate(IDS, max_new_tokens=1, output_attentions=True),
    "output_hidden_states": lambda view: view(IDS, output_hidden_states=True),
    "token_type_ids": lambda view: view(IDS, token_type_ids=IDS * 0),
    "packed sequences": lambda view: view(IDS, position_ids=torch.arange(9)[None] % 5),
    "DynamicCache": lambda view: view.generate(IDS, max_new_tokens=1, cache=transformers.DynamicCache()),
    "cache_implementation": lambda view: view.generate(IDS, max_new_tokens=1, cache_implementation="static"),
    "continuous batching": lambda view: view.generate_batch(IDS.tolist()),
    "padding_side": lambda view: view.generate(IDS, attention_mask=(torch.arange(9) < 8).expand(2, 9)),
    "a context of 12": lambda view: view(IDS.repeat(1, 2)),
    "attention_mask must be": lambda view: view(IDS, torch.ones(2, 1, 9, 9)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_it_cannot_do_is_refused_by_name(name):
    view, _ = refzoo.tiny_model("qwen3", max_position_embeddings=12).as_transformers()
    with pytest.raises(RefzooError, match=name):
        REFUSED[name](view)


def adapted(model, **options):
    torch.manual_seed(0)
    settings = peft.LoraConfig(**{"r": 4, "lora_alpha": 3, "init_lora_weights": False} | options)
    return peft.get_peft_model(model.as_transformers()[0], settings).eval()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("qwen3", {"target_modules": ["lm_head", "k_proj"], "use_rslora": True, "rank_pattern": {"k_proj": 2}}),
        ("qwen3", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("qwen3_5_moe", {"target_modules": "all-linear"}),
    ],
)
def test_a_save_merges_lora_and_leaves_the_model(family, options, tmp_path):
    model = refzoo.tiny_model(family)
    before = model.logits(IDS[0])
    wrapped = adapted(model, **options)
    for weight in wrapped.parameters():
        weight.data.mul_(1.1 if weight.requires_grad else 1)
    expected = wrapped(IDS[:1]).logits[0].detach()
    assert nmse(expected, before) > 1e-3
    assert nmse(refzoo.load(model.save(tmp_path / "out.gguf")).logits(IDS[0]), expected) < 1e-9
    close(model.logits(IDS[0]), expected)
    with wrapped.disable_adapter():
        close(refzoo.load(model.save(tmp_path / "base.gguf")).logits(IDS[0]), before)


@pytest.mark.parametrize("name", ["adapter", "adapter.gguf"])
def test_two_active_adapters_on_packed_weights_are_saved_as_one(name, tiny, tmp_path):
    model = refzoo.load(tiny("llama", "q4_0"), packed=True)
    wrapped = adapted(model)
    for other in ("second", "inactive"):
        wrapped.add_adapter(other, peft.LoraConfig(r=2, init_lora_weights=False))
    wrapped.base_model.set_adapter(["default", "second"])
    saved = refzoo.load(model.save(tmp_path / name, adapter_only=True), packed=True)
    assert nmse(saved.logits(IDS[0]), model.logits(IDS[0])) < 1e-9
    adapted(saved)
    with pytest.raises(RefzooError, match="loaded from an adapter"):
        saved.save(tmp_path / "another", adapter_only=True)


@pytest.mark.parametrize(
    ("options", "how", "cause"),
    [
        ({"use_dora": True}, {}, "Dora"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"target_modules": ["embed_tokens"]}, {}, "lora.layer.Embedding"),
        ({"trainable_token_indices": [1]}, {}, "TrainableTokens"),
        ({"init_lora_weights": "pissa"}, {"adapter_only": True}, "was changed since"),
        ({"rank_pattern": {"q_proj": 2}}, {"adapter_only": True}, "rank_pattern"),
        ({"init_lora_weights": True}, {"quant": "q4_0"}, "round away"),
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_a_save_that_would_not_be_exact_is_refused(options, how, cause, tiny, tmp_path):
    model = refzoo.load(tiny("qwen3", "q4_0"))
    for name, weight in adapted(model, **options).named_parameters():
        weight.data.add_(0.002 * ("lora_B" in name))
    with pytest.raises(RefzooError, match=cause):
        model.save(tmp_path / "out.gguf", **how)
    assert not list(tmp_path.iterdir())


def test_other_methods_of_peft_are_saved_once_peft_has_merged_them(tmp_path):
    model = refzoo.tiny_model("qwen3")
    settings = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)
    wrapped = peft.get_peft_model(model.as_transformers()[0], settings)
    expected = model.logits(IDS[0])
    with pytest.raises(RefzooError, match=r"ia3.*merge_and_unload"):
        model.save(tmp_path / "out.gguf")
    wrapped.merge_and_unload()
    close(refzoo.load(model.save(tmp_path / "out.gguf")).logits(IDS[0]), expected)


@pytest.mark.filterwarnings("ignore:target_parameters")
def test_an_adapter_for_transformers_stacked_experts_is_refused():
    wrapped = adapted(
        refzoo.tiny_model("qwen3_moe"), target_modules=["q_proj"], target_parameters=["experts.down_proj"]
    )
    with pytest.raises(RefzooError, match="target_parameters"):
        wrapped(IDS)


def test_finetune_refuses_a_model_with_adapters(tmp_path):
    model = refzoo.tiny_model("qwen3")
    adapted(model)
    with pytest.raises(RefzooError, match=r"already has peft's adapters; write it with model\.save"):
        refzoo.finetune(model, CHATS, tmp_path / "out.gguf")


def test_a_patch_cannot_ask_for_the_prompts_end_where_nothing_says_it():
    model = refzoo.tiny_model("qwen3")
    view, _ = model.as_transformers()
    with (
        refzoo.patch(model.module, {"model.layers.0": at_prompt_end}),
        pytest.raises(RefzooError, match=r"site\.positions"),
    ):
        view(torch.tensor([[5, 6, 7]]))
