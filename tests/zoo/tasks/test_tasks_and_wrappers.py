"""What `finetune` makes of wrapped and shared modules, what it needs installed, and how it chooses a task."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import refzoo
from helpers import outputs
from refzoo import RefzooError
from refzoo.tiny_models import tiny_model
from training_data import CHATS, DECISIONS, speech_rows, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:the score bias", "ignore:.*may do harm", "ignore:no other runtime")


def compile_whole(model):
    model.module = torch.compile(model.module, backend="eager")


def compile_a_block(model):
    layers = model.module.model.layers
    layers[0] = torch.compile(layers[0], backend="eager")


def spread(model):
    model.module = nn.DataParallel(model.module)


@pytest.mark.parametrize(
    ("wrap", "architecture", "method", "rows"),
    [
        (compile_whole, "llama", "lora", DECISIONS),
        (compile_a_block, "llama", "lora", CHATS),
        (spread, "llama", "full", CHATS),
        (spread, "decision2", "head", DECISIONS),
    ],
)
def test_a_wrapped_model_trains_like_a_plain_one(tmp_path, wrap, architecture, method, rows):
    def trained(model, name):
        task = "decision" if rows is DECISIONS else None
        result = refzoo.finetune(model, rows, tmp_path / name, method, task, epochs=1)
        return outputs(refzoo.load(result.output))

    wrapped = tiny_model(architecture)
    wrap(wrapped)
    parts = list(wrapped.module.modules())
    assert torch.equal(trained(wrapped, "wrapped"), trained(tiny_model(architecture), "plain"))
    assert list(wrapped.module.modules()) == parts


def test_a_wrapped_model_is_evaluated_and_calibrated_like_a_plain_one(tmp_path):
    def figures(wrap):
        text = tiny_model("llama")
        decider = tiny_model("decision2")
        wrap(text)
        wrap(decider)
        output = refzoo.calibrate(decider, DECISIONS, tmp_path / "out.gguf").output
        return refzoo.evaluate(text, CHATS), refzoo.load_config(output).temperatures

    assert figures(spread) == figures(lambda model: None)


def test_an_unknown_wrapper_is_refused_before_training(tmp_path):
    model = tiny_model("llama")
    model.module = nn.Sequential(model.module)
    with pytest.raises(RefzooError, match="Sequential is neither a model nor a wrapper"):
        refzoo.finetune(model, CHATS, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_block_at_two_places_has_its_adapter_merged_at_both(tmp_path):
    model = tiny_model("llama")
    model.module.model.layers[1] = model.module.model.layers[0]
    result = refzoo.finetune(model, CHATS, tmp_path / "out", epochs=2, lr=1e-2)
    assert result.export["largest_probability_change"] < 1e-5


def forbid(monkeypatch, *packages):
    """Importing one of them, or a module inside it, then fails."""
    for name in list(sys.modules):
        if name.partition(".")[0] in packages:
            monkeypatch.delitem(sys.modules, name)

    class Refusal:
        def find_spec(self, name, path, target=None):
            assert name.partition(".")[0] not in packages, f"{name} is imported"

    monkeypatch.setattr(sys, "meta_path", [Refusal(), *sys.meta_path])


@pytest.mark.filterwarnings("ignore:.*its text is kept")
def test_a_word_error_rate_needs_only_jiwer(tmp_path, monkeypatch):
    data = write_lines(tmp_path / "rows.jsonl", speech_rows(tmp_path)[:1])
    model = tiny_model("cohere_asr", max_position_embeddings=32)
    forbid(monkeypatch, "accelerate", "peft", "transformers")
    assert refzoo.evaluate(model, data).clips == 1


def test_the_memory_refusal_names_its_override(tmp_path, monkeypatch):
    monkeypatch.setenv("REFZOO_FREE_MEMORY", "1kB")
    with pytest.raises(RefzooError, match=r"full training needs .* lora, .*; to override .* REFZOO_FREE_MEMORY"):
        refzoo.finetune(tiny_model("llama"), CHATS, tmp_path / "out", "full")


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("llama", {"task": "speech"}, "is a text model, and cannot be trained for the task speech"),
        ("llama", {"task": "poems"}, "cannot be trained for the task poems"),
        ("decision2", {"task": "text"}, "is a decision model, and cannot be trained for the task text"),
        ("cohere_asr", {"task": "decision"}, "is a speech model, and cannot be trained for the task decision"),
        ("llama", {"method": "head"}, "the method head is for decisions"),
        ("llama", {"kl": 1}, "takes no kl; .*--task decision"),
        (
            "llama",
            {"calibration_data": CHATS},
            "temperatures are for decision models and classifiers, and this is a text model",
        ),
        ("llama", {"epoch": 1}, "unknown setting epoch"),
    ],
)
def test_what_a_task_cannot_do_is_refused(tmp_path, architecture, options, message):
    with pytest.raises(RefzooError, match=message):
        refzoo.finetune(tiny_model(architecture), CHATS, tmp_path / "out", **options)


@pytest.mark.oracle
def test_only_lora_imports_peft(tiny, tmp_path):
    program = (
        "import sys, refzoo\n"
        "for method in ('head', 'full'):\n"
        "    refzoo.finetune(*sys.argv[1:], method, epochs=1)\n"
        "print(sorted({'accelerate', 'jiwer', 'peft', 'transformers'} & sys.modules.keys()))"
    )
    arguments = [tiny("decision2"), write_lines(tmp_path / "rows.jsonl", DECISIONS), tmp_path / "out"]
    assert subprocess.check_output([sys.executable, "-c", program, *arguments], text=True) == "['accelerate']\n"
