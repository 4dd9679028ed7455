"""Training on a base in bfloat16."""

import pytest
import torch

import refzoo
from refzoo import RefzooError
from refzoo.training import exporting, finetuning

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = [{"text": "It is what you have."}, {"text": "And this is the rest."}]
LABELLED = [row | {"label": label} for row, label in zip(TEXTS, "ab", strict=True)]
SETTINGS = {"dtype": "bfloat16", "max_steps": 3, "save_every": 1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = refzoo.tiny_model("qwen3", hidden_size=32, intermediate_size=64, num_hidden_layers=1)
    return model.save(tmp_path_factory.mktemp("base") / "base.gguf", "bf16")


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (TEXTS, {"gradient_checkpointing": True}),
        (TEXTS, {"packed": True, "adapter_only": True}),
        (LABELLED, {"task": "classification"}),
        (LABELLED, {"task": "decision", "question": "Which?", "method": "head"}),
    ],
)
def test_only_the_trained_weights_are_float32(base, tmp_path, monkeypatch, rows, options):
    kinds = set()

    def export(task, *rest):
        kinds.update((weight.requires_grad, weight.dtype) for weight in task.model.module.parameters())
        return exporting.export(task, *rest)

    monkeypatch.setattr(finetuning, "export", export)
    result = refzoo.finetune(base, rows, tmp_path / "out", **SETTINGS, **options)
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert result.last_epoch_loss < result.first_epoch_loss
    assert result.recipe["dtype"] == "bfloat16"


def test_the_merge_keeps_an_update_that_bfloat16_would_round_away(base, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "TOKENS_IN_A_PROBE", 2)
    model = refzoo.load(base, dtype="bfloat16")
    result = refzoo.finetune(model, TEXTS, tmp_path / "out.gguf", max_steps=1, lr=1e-6)
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (refzoo.load_state_dict(path)[name] for path in (base, result.output))
    assert (before != after).float().mean() > 0.9
    assert (before == after.bfloat16()).float().mean() > 0.9
    assert result.export["answers"] == 4


def test_a_run_resumes_only_in_its_own_dtype(base, tmp_path):
    def interrupt(line):
        if line["step"] == 2:
            raise KeyboardInterrupt

    output = tmp_path / "out.gguf"
    with pytest.raises(KeyboardInterrupt):
        refzoo.finetune(base, TEXTS, output, callback=interrupt, **SETTINGS)
    assert refzoo.finetune(base, TEXTS, output, **SETTINGS | {"dtype": "float32"}).resumed_at == 0
    assert refzoo.finetune(base, TEXTS, output, **SETTINGS).resumed_at == 1
    whole = refzoo.finetune(base, TEXTS, tmp_path / "whole.gguf", **SETTINGS).output
    torch.testing.assert_close(refzoo.load_state_dict(output), refzoo.load_state_dict(whole), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"method": "full", "dtype": "bfloat16"}, "full cannot train bfloat16"), ({"dtype": "float16"}, "or bfloat16")],
)
def test_what_would_round_the_training_away_is_refused(base, tmp_path, options, cause):
    with pytest.raises(RefzooError, match=cause):
        refzoo.finetune(base, TEXTS, tmp_path / "out", **options)
