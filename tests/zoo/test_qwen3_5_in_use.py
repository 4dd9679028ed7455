"""What users do with any text model, on one whose layers are mostly recurrent."""

import pytest
import torch
from matplotlib.figure import Figure

import refzoo
from helpers import FIXTURES, REQUEST, close, needs_fixtures, nmse
from refzoo import RefzooError, plots
from refzoo.loaders.families import FAMILIES
from refzoo.tiny_models import tiny_model
from refzoo.watching import checkpointing
from training_data import CHATS, DECISIONS

pytestmark = pytest.mark.filterwarnings("ignore:the score bias", "ignore:upstream llama.cpp")
PROMPT = "It is what you have"
LINEAR = "model.layers.0.linear_attn"


def under(task):
    return tiny_model("qwen3_5") if task == "text" else tiny_model("decision2", backbone=FAMILIES["qwen3_5"].tiny)


def test_tiny_takes_it_as_a_backbone(cli, tmp_path):
    assert cli("tiny", "decision2", tmp_path / "decision.gguf", "--backbone", "qwen3_5").status == 0
    assert refzoo.load(tmp_path / "decision.gguf").config.backbone.model_type == "qwen3_5"


def test_tiny_refuses_a_backbone_that_it_cannot_use(tmp_path):
    with pytest.raises(RefzooError, match="backbone is for a head"):
        refzoo.tiny("llama", tmp_path, backbone="qwen3_5")
    with pytest.raises(RefzooError, match=r"'cohere_asr' is not one of .*qwen3_5"):
        refzoo.tiny("decision2", tmp_path, backbone="cohere_asr")


@pytest.mark.parametrize("kind", ["text", "decision"])
def test_a_padded_batch_has_the_loss_and_gradients_of_its_rows_alone(kind):
    model = under(kind)
    task = refzoo.training_task(model)
    examples = task.read(CHATS if kind == "text" else DECISIONS[:2])
    assert len({example.size for example in examples}) > 1

    def with_gradients(loss):
        gradients = torch.autograd.grad(loss, list(model.module.parameters()))
        return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    terms = [task.loss(model.module, task.batch([example])) * example.loss_terms for example in examples]
    alone = with_gradients(sum(terms) / sum(example.loss_terms for example in examples))
    together = with_gradients(task.loss(model.module, task.batch(examples)))
    with checkpointing(model.module):
        recomputed = with_gradients(task.loss(model.module, task.batch(examples)))
    for loss, gradients in (together, recomputed):
        close(loss, alone[0])
        assert nmse(gradients, alone[1]) < 1e-9


def test_the_head_trains_on_the_states_of_the_rows_alone():
    task = refzoo.training_task(under("decision"))
    examples = task.read(DECISIONS[:2])
    module = task.model.module
    alone = torch.stack([task.loss(module, task.batch([example])) for example in examples])
    close(task.loss(module, task.batch(task.with_states(examples))), alone.mean())


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("head", {"task": "decision"}),
        ("lora", {"packed": True, "gradient_checkpointing": True}),
        ("lora", {"mixed_precision": "bf16"}),
        ("full", {"mixed_precision": "bf16", "gradient_checkpointing": True}),
    ],
)
def test_each_method_trains_its_own_weights(tiny, tmp_path, method, options):
    base = tiny("qwen3_5", "q8_0")
    rows = DECISIONS[:1] if method == "head" else CHATS[:2]
    result = refzoo.finetune(base, rows, tmp_path / "out", method, epochs=3, lr=2e-4, **options)
    assert result.last_epoch_loss < result.first_epoch_loss
    assert result.export["largest_probability_change"] < 1e-4
    old = refzoo.load_state_dict(base)
    new = refzoo.load_state_dict(result.output)
    backbone = [name for name in old if name.startswith("model.")]
    trained = {"head": [], "lora": [name for name in backbone if "_proj" in name], "full": backbone}
    assert [name for name in backbone if not torch.equal(old[name], new[name])] == trained[method]


@pytest.mark.parametrize("packed", [False, True])
def test_the_state_stays_float32_under_bfloat16(tiny, packed):
    model = refzoo.load(tiny("qwen3_5", "bf16"), dtype="bfloat16", packed=packed)
    with refzoo.capture(model.module, f"{LINEAR}.state", LINEAR) as seen:
        model.generate([PROMPT, "It"], 2)
    assert {state.dtype for state in seen[f"{LINEAR}.state"]} == {torch.float32}
    assert {output.dtype for output in seen[LINEAR]} == {torch.bfloat16}
    assert nmse(model.logits(PROMPT), refzoo.load(tiny("qwen3_5", "bf16")).logits(PROMPT)) < 1e-2


@pytest.mark.parametrize("part", ["conv1d", "act_fn", "q_norm", "k_norm", "beta", "decay", "readout", "norm"])
def test_a_part_of_the_linear_layer_is_captured_and_patched(part):
    model = under("text")
    path = f"{LINEAR}.{part}"
    with refzoo.capture(model.module, path) as seen:
        plain = model.logits(PROMPT)
    (output,) = seen[path]
    with refzoo.patch(model.module, {path: lambda _: output}):
        assert torch.equal(model.logits(PROMPT), plain)
    with refzoo.patch(model.module, {path: torch.zeros_like}):
        assert nmse(model.logits(PROMPT), plain) > 1e-4


@torch.no_grad()
def test_a_patched_state_is_what_the_next_token_continues_from():
    module = under("text").module

    def two_passes():
        cache = module.new_cache(1, 4)
        return [module(torch.tensor([ids]), cache=cache) for ids in ([5, 6, 7], [8])]

    prompt, step = two_passes()
    with refzoo.patch(module, {f"{LINEAR}.state": torch.zeros_like}):
        patched_prompt, patched_step = two_passes()
    assert torch.equal(patched_prompt, prompt)
    assert nmse(patched_step, step) > 1e-4


def test_the_plots(tiny):
    def axes():
        return Figure().subplots()

    model = under("text")
    kinds = model.config.layer_types
    attending = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
    with pytest.raises(RefzooError, match=f"layer 0 has no attention.*: {', '.join(map(str, attending))}$"):
        plots.attention(model, PROMPT)
    shown = plots.attention(model, PROMPT, attending[0], ax=axes()).images[0].get_array()
    assert shown.sum(1).tolist() == pytest.approx([1] * len(shown), abs=1e-5)

    lens = plots.logit_lens(model, PROMPT, ax=axes()).images[0].get_array()
    assert len(lens) == len(kinds)
    assert lens[-1].tolist() == pytest.approx(model.logits(PROMPT).softmax(-1).amax(-1).tolist(), abs=1e-5)

    decider = under("decision")
    question = REQUEST["questions"]["team"]
    logits = plots.decision_terms(decider, "It broke.", question, axes()).lines[0].get_xdata()
    answer = decider.system_one("It broke.", {"team": question}).answers["team"]
    assert torch.tensor(logits).softmax(0).tolist() == pytest.approx(list(answer["probabilities"].values()), abs=1e-5)

    rounding = plots.quantisation_error(tiny("qwen3_5", "q8_0"), tiny("qwen3_5"), axes())
    assert "linear_attn.out_proj" in [label.get_text() for label in rounding.get_yticklabels()]
    assert max(max(line.get_xdata()) for line in rounding.lines) < 1e-4


@needs_fixtures
@pytest.mark.parametrize(("source", "parts"), [("hub", ["vision", "prediction"]), ("model-q8_0.gguf", ["prediction"])])
def test_inspect_says_what_is_skipped_and_leaves_it_out_of_the_memory(cli, source, parts):
    path = FIXTURES / "qwen3.5" / source
    summary = refzoo.inspect(path, tensors=True)
    passed_over = ("model.visual.", "mtp.", "blk.5.")
    used = [tensor for tensor in summary.tensors if not tensor["name"].startswith(passed_over)]
    assert sum(summary.skipped.values()) == summary.tensor_count - len(used)
    assert summary.memory["packed"] == sum(tensor["bytes"] for tensor in used)
    assert all(part in cli("inspect", path).out for part in parts)


@needs_fixtures
@pytest.mark.parametrize("end", [620, 622])
def test_the_published_folder_stops_at_both_end_tokens(end):
    model = refzoo.load(FIXTURES / "qwen3.5/hub")
    with refzoo.patch(model.module, {"lm_head": lambda logits: logits.index_fill(-1, torch.tensor(end), 1e4)}):
        assert model.generate(PROMPT, 3).token_ids == [end]
