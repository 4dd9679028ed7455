"""A patch's site names the same tokens in scoring, evaluating and training."""

import pytest
import torch

import refzoo
from helpers import close, noise
from refzoo import RefzooError

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [{"prompt": "It is what", "completion": " you have."}, {"prompt": "And", "completion": " this is the rest."}]
TURN = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
PATH = "model.layers.0.mlp"


def small(architecture="qwen3"):
    return refzoo.tiny_model(architecture, hidden_size=32, intermediate_size=48)


def steer(x, site):
    marked = site.last_prompt_token + 0.1 * site.positions
    return x * (1 + marked[..., None]) + marked[..., None] * torch.arange(x.shape[-1]).cos()


def noting(ends, lengths):
    def note(x, site):
        ends.extend(site.positions[site.last_prompt_token].tolist())
        lengths.extend((site.positions >= 0).sum(1).tolist())
        return x

    return note


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
def test_score_evaluate_the_loss_and_finetune_agree(architecture, tmp_path):
    model = small(architecture)
    task = refzoo.training_task(model)
    examples = task.read(ROWS)

    def scored(examples):
        starts = [example.size - example.loss_terms for example in examples]
        pairs = zip((example.ids for example in examples), starts, strict=True)
        total = sum(model.score(ids[:start], ids[start:]).total for ids, start in pairs)
        return pytest.approx(-total / sum(example.loss_terms for example in examples), abs=1e-4)

    plain = scored(examples)
    with refzoo.patch(model.module, {PATH: steer}):
        assert refzoo.evaluate(model, ROWS).loss == scored(task.read(ROWS, "evaluate"))
        loss = task.loss(model.module, task.batch(examples))
        assert loss.item() == scored(examples) != plain
        loss.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.module.parameters()])
        log = []
        settings = {"max_steps": 1, "lr": 1e-12, "gradient_checkpointing": True, "callback": log.append}
        refzoo.finetune(model, ROWS, tmp_path / "out", "full", eval_data=ROWS, **settings)
        assert log[-1]["loss"] == scored(examples)
        assert log[-1]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
        assert log[-1]["eval_loss"] == scored(task.read(ROWS, "validate"))


def test_a_vector_on_the_last_prompt_token_gets_its_gradient():
    model = small()
    task = refzoo.training_task(model)
    batch = task.batch(task.read(ROWS))
    marks = torch.zeros(*batch["ids"].shape, 1)
    for row, given in enumerate(ROWS):
        marks[row, len(model.prompt_ids(given["prompt"])) - 1] = 1
    vector = torch.zeros(32, requires_grad=True)

    def gradient(change):
        with refzoo.patch(model.module, {PATH: change}):
            return torch.autograd.grad(task.loss(model.module, batch), vector)[0]

    expected = gradient(lambda x: x + vector * marks)
    assert expected.any()
    close(gradient(lambda x, site: x + vector * site.last_prompt_token[..., None]), expected)


def test_drift_and_the_language_head_see_the_prompts_end():
    model = small()
    ends = []
    with refzoo.patch(model.module, {"lm_head": noting(ends, [])}):
        refzoo.drift(model, model, ROWS[:1])
    assert set(ends) == {len(model.prompt_ids(ROWS[0]["prompt"])) - 1}


@pytest.mark.parametrize("row", [{"text": "It is what you have."}, {"messages": TURN * 2}])
def test_a_row_without_one_prompt_has_positions_but_no_last_prompt_token(row):
    model = small()
    with refzoo.patch(model.module, {PATH: steer}), pytest.raises(RefzooError, match="no one last prompt token"):
        refzoo.evaluate(model, [row])
    with refzoo.patch(model.module, {PATH: lambda x, site: x * (site.positions >= 0)[..., None]}):
        patched = refzoo.evaluate(model, [row]).loss
    assert patched == refzoo.evaluate(model, [row]).loss


def test_speech_trains_with_the_prompt_that_it_transcribes_with():
    model = refzoo.tiny_model("cohere_asr")
    task = refzoo.training_task(model)
    clip = {"audio": (noise(3000), 16000), "language": "en"}
    examples = task.read([clip | {"text": text} for text in ("It is what", "No")])
    ends, lengths = [], []
    with refzoo.patch(model.module, {"model.decoder.layers.0": noting(ends, lengths)}):
        task.loss(model.module, task.batch(examples))
    assert ends == [len(model.prompt_ids()) - 1] * 2
    assert lengths == [len(example.ids) for example in examples]


@pytest.mark.parametrize(("architecture", "options"), [("classifier", {}), ("decision2", {"question": "Which?"})])
def test_a_heads_loss_knows_where_each_row_ends(architecture, options):
    model = refzoo.tiny_model(architecture)
    labels = model.labels if architecture == "classifier" else "ab"
    task = refzoo.training_task(model, **options)
    examples = task.read(
        [{"text": text, "label": label} for text, label in zip(("It is what", "No"), labels[:2], strict=True)]
    )
    ends, lengths = [], []
    with refzoo.patch(model.module, {PATH: noting(ends, lengths)}):
        task.loss(model.module, task.batch(examples))
    assert lengths == [end + 1 for end in ends] == [example.size for example in examples]


@pytest.mark.parametrize("method", ["head", "full"])
@pytest.mark.parametrize("options", [{"task": "classification"}, {"task": "decision", "question": "Which?"}])
def test_a_new_head_is_trained_and_validated_with_each_rows_own_end(method, options, tmp_path):
    model = small()
    rows = [{"text": "It is what you have", "label": "a"}, {"text": "No", "label": "b"}]
    batches = []

    def note(x, site):
        if len(x) == 2:
            batches.append(site.positions[site.last_prompt_token].tolist())
        return x

    with refzoo.patch(model.module, {PATH: note}):
        refzoo.finetune(model, rows, tmp_path / "out", method, eval_data=rows, max_steps=1, **options)
    task = refzoo.training_task(refzoo.load(tmp_path / "out"))
    assert len(batches) >= 2
    assert all(sorted(ends) == sorted(example.size - 1 for example in task.read(rows)) for ends in batches)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("side", ["input", "output"])
def test_a_hook_on_an_adapted_layer_acts_as_on_the_merged_one(side, packed, tmp_path):
    path = "model.layers.0.mlp.up_proj"

    def changed(model):
        if side == "output":
            return refzoo.patch(model.module, {path: lambda x: -3 * x})
        return model.module.get_submodule(path).register_forward_pre_hook(lambda _, inputs: -3 * inputs[0])

    model = refzoo.load(small().save(tmp_path / "base.gguf", "q8_0"), packed=packed)
    with changed(model):
        result = refzoo.finetune(model, ROWS, tmp_path / "out", eval_data=ROWS, max_steps=3, lr=1e-2)
    assert result.improved
    exported = refzoo.load(result.output)
    with changed(exported):
        task = refzoo.training_task(exported)
        loss = task.loss(exported.module, task.batch(task.read(ROWS, "validate")))
    assert loss.item() == pytest.approx(result.best_eval_loss, abs=1e-4)
