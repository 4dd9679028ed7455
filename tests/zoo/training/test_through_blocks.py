"""With `quant`, the model that is trained is the model that is written."""

import gguf
import pytest
import torch

import refzoo
from oracles import tool
from refzoo import RefzooError
from refzoo.tiny_models import tiny_config, tiny_model
from training_data import CHATS, DECISIONS, speech_rows, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:.*trained on")
LABELLED = [{"text": "charged twice", "label": "billing"}, {"text": "it is broken", "label": "returns"}]
TEXTS = [{"text": "It is what you have, and this is the rest."}, {"text": "Not on this, or by that."}]
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # K blocks have 256 values.


def tensors_of(path):
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


@torch.no_grad()
def loss_of(model, rows):
    task = refzoo.training_task(refzoo.load(model))
    return task.validate(task.batch(task.read(rows, "validate")))["loss"]


def assert_written_as_trained(run, rows):
    assert run.best_step > 0
    assert run.export["largest_probability_change"] < 1e-5
    assert loss_of(run.output, rows) == pytest.approx(run.best_eval_loss, rel=1e-4)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    ("architecture", "base", "quant"),
    [("llama", "q4_0", "q4_0"), ("qwen3_5", "q4_0", "q4_0"), ("qwen3_moe", None, "q4_1"), ("qwen3", "q4_0", "q8_0")],
)
def test_a_language_model(tiny, tmp_path, architecture, base, quant, method):
    source = tiny(architecture, base)
    run = refzoo.finetune(source, CHATS, tmp_path / "out.gguf", method, quant=quant, eval_data=CHATS, lr=2e-3)
    assert_written_as_trained(run, CHATS)
    start = refzoo.load(source).save(tmp_path / "start.gguf", quant)
    assert run.validation[0]["eval_loss"] == pytest.approx(loss_of(start, CHATS), rel=1e-5)


@pytest.mark.parametrize("method", ["head", "lora", "full"])
@pytest.mark.parametrize(("task", "rows"), [("decision", DECISIONS), ("classification", LABELLED)])
def test_a_new_head(tiny, tmp_path, task, rows, method):
    run = refzoo.finetune(
        tiny("qwen3"), rows, tmp_path / "out.gguf", method, task, quant="q4_0", eval_data=rows, epochs=3
    )
    assert_written_as_trained(run, rows)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_speech(tiny, tmp_path, method):
    rows = write_lines(tmp_path / "rows.jsonl", speech_rows(tmp_path))
    source = tiny("cohere_asr", "q4_0")
    run = refzoo.finetune(source, rows, tmp_path / "out.gguf", method, quant="q4_0", eval_data=rows, epochs=2)
    assert_written_as_trained(run, rows)


@pytest.mark.parametrize("quant", ["q4_0", "q8_0"])
def test_packed_weights_train_like_dense_ones(tiny, tmp_path, quant):
    runs = [
        refzoo.finetune(tiny("llama", "q4_0"), CHATS, tmp_path / f"{packed}.gguf", quant=quant, packed=packed)
        for packed in (False, True)
    ]
    assert runs[1].last_epoch_loss == pytest.approx(runs[0].last_epoch_loss, rel=1e-4)
    assert runs[1].export["largest_probability_change"] < 1e-5


@pytest.mark.parametrize("settings", [{}, {"method": "full"}, {"dtype": "bfloat16"}, {"packed": True}], ids=str)
@pytest.mark.parametrize("quant", ["q4_0", "q8_0"])
def test_step_0_is_the_base_bit_for_bit(tiny, tmp_path, quant, settings):
    source = tiny("qwen3_5", quant)
    refzoo.finetune(source, CHATS, tmp_path / "out.gguf", quant=quant, lr=1e-12, max_steps=1, **settings)
    written = tensors_of(tmp_path / "out.gguf")
    for name, (kind, data) in tensors_of(source).items():
        if kind != "F32" or "dtype" not in settings:  # bfloat16 rounds the norms.
            assert written[name] == (kind, data), name


def test_the_default_settings_keep_the_gain(tiny, tmp_path):
    source = tiny("qwen3", "q4_0")
    gains = {}
    for quant in (None, "q4_0"):
        run = refzoo.finetune(source, CHATS, tmp_path / f"{quant}.gguf", quant=quant, epochs=20)
        gains[quant] = loss_of(source, CHATS) - loss_of(run.output, CHATS)
    assert gains["q4_0"] > 0.9 * gains[None] > 0.5


def test_the_default_rate_follows_the_grid(tmp_path):
    rates = []
    for size in (1, 10):
        model = tiny_model("qwen3")
        for weight in model.module.parameters():
            weight.data *= size if weight.ndim > 1 else 1
        rates.append(refzoo.finetune(model, CHATS, tmp_path / f"{size}.gguf", quant="q4_0", max_steps=1).recipe["lr"])
    assert rates[1] - 2e-4 == pytest.approx(10 * (rates[0] - 2e-4), rel=0.1)
    assert rates[0] > 3e-4


def test_a_later_save_in_that_type_rounds_nothing(tiny, tmp_path):
    run = refzoo.finetune(tiny("llama", "q4_0"), CHATS, tmp_path / "out.gguf", quant="q4_0", lr=1e-2)
    again = refzoo.load(run.output).save(tmp_path / "again.gguf", "q4_0")
    assert tensors_of(again) == tensors_of(run.output) != tensors_of(tiny("llama", "q4_0"))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_resumes_to_the_same_bytes(tiny, tmp_path, method):
    def interrupt(line):
        if line["step"] == 4:
            raise KeyboardInterrupt

    settings = {"method": method, "quant": "q4_0", "lr": 3e-3, "epochs": 6, "eval_data": TEXTS}
    whole = refzoo.finetune(tiny("qwen3", "q4_0"), TEXTS, tmp_path / "whole.gguf", **settings)
    with pytest.raises(KeyboardInterrupt):
        refzoo.finetune(tiny("qwen3", "q4_0"), TEXTS, tmp_path / "cut.gguf", callback=interrupt, **settings)
    cut = refzoo.finetune(tiny("qwen3", "q4_0"), TEXTS, tmp_path / "cut.gguf", **settings)
    assert cut.resumed_at == 3
    assert tensors_of(cut.output) == tensors_of(whole.output)
    assert not list(tmp_path.glob(".*"))


def test_the_callers_model_is_not_rounded(tiny, tmp_path):
    model = refzoo.load(tiny("qwen3"))
    before = {name: weight.clone() for name, weight in model.module.state_dict().items()}
    refzoo.finetune(model, CHATS, tmp_path / "out.gguf", "full", quant="q4_0", max_steps=1)
    assert all(torch.equal(weight, before[name]) for name, weight in model.module.state_dict().items())
    assert model.origin.kind is None


@pytest.mark.oracle
@pytest.mark.parametrize(("quant", "method"), [("q4_k_m", "lora"), ("q3_k_m", "full"), ("iq4_xs", "lora")])
def test_k_types_and_llama_cpps_logits(tmp_path, quant, method):
    source = tiny_model("qwen3", **WIDE).save(tmp_path / "base.gguf", quant)
    run = refzoo.finetune(source, CHATS, tmp_path / "out.gguf", method, quant=quant, eval_data=CHATS, epochs=10)
    assert_written_as_trained(run, CHATS)
    assert run.validation[0]["eval_loss"] == pytest.approx(loss_of(source, CHATS), rel=1e-5)
    kinds = [{name: kind for name, (kind, _) in tensors_of(path).items()} for path in (source, run.output)]
    assert kinds[0] == kinds[1]
    refzoo.assert_matches(refzoo.golden(run.output, tmp_path / "golden", prompt="It is what you have"), run.output)


@pytest.mark.oracle
def test_a_type_with_no_grid_is_refused(tmp_path):
    with pytest.raises(RefzooError, match="IQ3_S, which has no grid"):
        refzoo.finetune(tiny_model("qwen3", **WIDE), CHATS, tmp_path / "out.gguf", quant="iq3_s")


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "changes", "quant"),
    [
        ("qwen3", WIDE | {"tie_word_embeddings": True}, "q4_0"),
        ("llama", WIDE | {"tie_word_embeddings": False}, "q5_1"),
        ("qwen3", {}, "q4_0"),
        ("qwen3", WIDE, "q8_0"),
        ("qwen3_moe", {"num_experts": 8}, "q4_0"),
        ("qwen3_5_moe", {"num_experts": 8}, "q4_1"),
        ("embedder", {"backbone": tiny_config("qwen3")}, "q5_0"),
    ],
)
def test_a_types_name_means_llama_cpps_recipe(tmp_path, architecture, changes, quant):
    model = tiny_model(architecture, **changes)
    tool("llama-quantize", model.save(tmp_path / "f32.gguf"), tmp_path / "theirs.gguf", quant)
    ours = model.save(tmp_path / "ours.gguf", quant)
    kinds = [{name: kind for name, (kind, _) in tensors_of(path).items()} for path in (ours, tmp_path / "theirs.gguf")]
    assert kinds[0] == kinds[1]
    theirs = refzoo.load_state_dict(tmp_path / "theirs.gguf")
    for name, values in refzoo.load_state_dict(ours).items():
        # The order of float32 sums decides between two scales that are equally good.
        assert (values == theirs[name]).float().mean() > 0.98, name
