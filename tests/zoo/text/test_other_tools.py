"""Trainer, TRL and lm-eval on `as_transformers`, beside transformers' own model."""

import json
import math

import pytest
import torch

import refzoo
from helpers import nmse
from refzoo import RefzooError

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
TEXT = "It was on the table, as you can see"
PAIRS = [
    {"prompt": "What is that?", "chosen": " It is the one for you.", "rejected": " No."},
    {"prompt": "Can it be as it was on the day?", "chosen": " It can.", "rejected": " That is not for you to ask."},
]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    import datasets
    import huggingface_hub
    from accelerate.state import AcceleratorState

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.chdir(tmp_path)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def settings(kind, **changes):
    usual = {"max_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 2, "logging_steps": 1}
    return kind("run", use_cpu=True, report_to="none", disable_tqdm=True, **usual | changes)


def rows(listed):
    from datasets import Dataset

    return Dataset.from_list(listed)


def lora(**options):
    from peft import LoraConfig

    return LoraConfig(**options)


def their_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def first_loss(trainer):
    trainer.train()
    return trainer.state.log_history[0]["loss"]


def check_training_is_saved(model, trainer):
    before = model.logits(TEXT)
    trainer.train()
    check_saved(model, before)


def check_saved(model, before):
    saved = refzoo.load(model.save("out.gguf")).logits(TEXT)
    assert nmse(saved, before) > 1e-5
    assert nmse(saved, model.logits(TEXT)) < 1e-9


def test_trainer_trains_evaluates_and_resumes(tiny):
    from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

    def trainer_of(trained):
        data = [tokenizer(pair["prompt"] + pair["chosen"]) for pair in PAIRS]
        arguments = settings(
            TrainingArguments, save_steps=1, per_device_train_batch_size=1, gradient_accumulation_steps=2
        )
        return Trainer(trained, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), data, data)

    model, resumed = refzoo.load(tiny("qwen3")), refzoo.load(tiny("qwen3"))
    view, tokenizer = model.as_transformers()
    theirs, ours = trainer_of(their_model(tiny("qwen3"))), trainer_of(view)
    expected = first_loss(theirs)
    check_training_is_saved(model, ours)
    assert ours.state.log_history[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-3)
    trainer_of(resumed.as_transformers()[0]).train("run/checkpoint-1")
    assert nmse(resumed.logits(TEXT), model.logits(TEXT)) < 1e-9
    with pytest.raises(RefzooError, match="write the trained model with"):
        refzoo.load("run/checkpoint-1")


def test_sft_with_its_defaults_trains_lora_beside_packed_weights(tiny):
    from trl import SFTConfig, SFTTrainer

    from training_data import CHATS

    model = refzoo.load(tiny("qwen3", "q4_0"), packed=True)
    view, _ = model.as_transformers()
    check_training_is_saved(model, SFTTrainer(view, settings(SFTConfig), train_dataset=rows(CHATS), peft_config=lora()))
    assert nmse(refzoo.load("run/checkpoint-2").logits(TEXT), model.logits(TEXT)) < 1e-9


@pytest.mark.parametrize("cause", ["without packing", "skips a patch", "packed weights cannot be trained"])
def test_what_sft_cannot_do_is_refused(cause, tiny):
    from trl import SFTConfig, SFTTrainer

    model = refzoo.load(tiny("qwen3", "q4_0"), packed=True)
    view, _ = model.as_transformers()
    arguments = settings(SFTConfig, packing=cause == "without packing")
    trainer = SFTTrainer(view, arguments, train_dataset=rows([{"text": TEXT}] * 2))
    changes = {"lm_head": torch.tanh} if cause == "skips a patch" else {}
    with refzoo.patch(model.module, changes), pytest.raises(RefzooError, match=cause):
        trainer.train()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_the_first_loss_of_dpo_is_that_on_transformers_own_model(family, tiny):
    from trl import DPOConfig, DPOTrainer

    def loss(policy, reference):
        arguments = settings(DPOConfig, bf16=False, max_steps=1, save_strategy="no")
        return first_loss(DPOTrainer(policy, reference, arguments, None, rows(PAIRS), processing_class=tokenizer))

    other = refzoo.tiny(family, "other", seed=1)
    view, tokenizer = refzoo.load(tiny(family)).as_transformers()
    ours = loss(view, refzoo.load(other).as_transformers()[0])
    assert abs(ours - math.log(2)) > 0.01
    assert ours == pytest.approx(loss(their_model(tiny(family)), their_model(other)), rel=1e-5)


@pytest.mark.parametrize("with_lora", [False, True])
def test_dpo_starts_from_the_edited_and_patched_model_as_its_reference(with_lora, tiny):
    from trl import DPOConfig, DPOTrainer

    model = refzoo.load(tiny("qwen3", "f32"))
    model.module.model.norm.weight.data.neg_()
    view, _ = model.as_transformers()
    arguments = settings(DPOConfig, bf16=False)
    before = model.logits(TEXT)
    with refzoo.patch(model.module, {"model.layers.0": lambda x, site: x + site.positions[..., None].cos()}):
        trainer = DPOTrainer(view, args=arguments, train_dataset=rows(PAIRS), peft_config=lora() if with_lora else None)
        trainer.train()
    check_saved(model, before)
    first, second = trainer.state.log_history[:2]
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert second["loss"] < first["loss"] - 1e-3


@pytest.mark.parametrize(("family", "with_lora"), [("qwen3", True), ("qwen3_5", False)])
def test_grpo_changes_the_saved_gguf(family, with_lora, tiny):
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, **others):
        return [float(sum(ids)) for ids in completion_ids]

    model = refzoo.load(tiny(family, "q8_0"), packed=with_lora)
    view, tokenizer = model.as_transformers()
    arguments = settings(GRPOConfig, num_generations=2, max_completion_length=4, beta=0.1)
    data = rows([{"prompt": pair["prompt"]} for pair in PAIRS])
    adapter = lora() if with_lora else None
    trainer = GRPOTrainer(view, reward, arguments, data, processing_class=tokenizer, peft_config=adapter)
    check_training_is_saved(model, trainer)
    first, second = trainer.state.log_history[:2]
    assert first["kl"] < 1e-6 < second["kl"]


def test_lm_eval_scores_a_packed_gguf_and_a_patch(tiny, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    def answers(scored):
        common = {"dataset_path": "json", "dataset_kwargs": {"data_files": "pairs.json"}, "test_split": "train"}
        choose = {"output_type": "multiple_choice", "doc_to_choice": "{{[chosen, rejected]}}", "doc_to_target": 0}
        write = {"doc_to_target": "chosen", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5}}
        kinds = {"choose": choose, "write": write}
        tasks = [{"task": name, "doc_to_text": "prompt", **common, **own} for name, own in kinds.items()]
        harness = HFLM(scored, tokenizer=tokenizer, batch_size=2)
        samples = simple_evaluate(harness, tasks=tasks, task_manager=TaskManager(include_defaults=False))["samples"]
        likelihoods = [reply[0] for sample in samples["choose"] for reply in sample["filtered_resps"]]
        return likelihoods, [sample["filtered_resps"] for sample in samples["write"]]

    (tmp_path / "pairs.json").write_text(json.dumps(PAIRS))
    model = refzoo.load(tiny("qwen3", "q4_0"), packed=True)
    view, tokenizer = model.as_transformers()
    expected, expected_texts = answers(their_model(model.save("dense")))
    likelihoods, texts = answers(view)
    assert len(likelihoods) == 4
    assert likelihoods == pytest.approx(expected, rel=1e-5)
    assert texts == expected_texts
    with refzoo.patch(model.module, {"model.layers.0.mlp": torch.zeros_like}):
        patched, _ = answers(view)
    assert all(abs(one - other) > 0.01 for one, other in zip(patched, expected, strict=True))
