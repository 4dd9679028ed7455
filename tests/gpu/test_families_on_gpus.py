"""Every family and head gives the CPU's results on a GPU, and split between it and the CPU."""

import json
import re
from functools import cache

import matplotlib.pyplot as plt
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import refzoo
from helpers import GPU, IS_SIMULATED, REQUEST, TEXTS, close, nmse, noise, outputs, same_json
from refzoo import plots
from refzoo.goldens.diagnose.diagnosis import Diagnosis
from refzoo.goldens.diagnose.mistakes import MISTAKES
from refzoo.goldens.diagnose.trials import Outcome
from refzoo.goldens.record.precision import true_float32
from refzoo.loaders import memory
from refzoo.loaders.families import FAMILIES
from refzoo.ops import RMSNorm
from training_data import CHATS, DECISIONS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:.*(token limit|no other runtime|is trained on)"),
]
HEADS = ["decision2", "embedder", "reranker", "classifier", "cohere_asr"]
OTHER_GPU = "sim:1" if IS_SIMULATED else "cpu"
SPLITS = {
    "whole": {"device": GPU},
    "split": {"device": GPU, "gpu_layers": 2},
    # The stream changes its device at every part, and ends on the CPU.
    "to and fro": {"device": {"": "cpu", "**.layers.0": GPU, "**.layers.1": OTHER_GPU}},
}
SPEECH_SPLIT = {"": GPU, "model.*coder.layers.0": "cpu", "model.decoder.proj": OTHER_GPU, "*.pos_emb": "cpu"}
PROMPTS = [[5, 6, 7, 8, 9], [300], [1, 2]]
LABELLED = [{"text": text, "label": label} for text, label in zip(TEXTS, "aba", strict=True)]
SPOKEN = [{"audio": noise(6_900 + 3_200 * seed, seed), "language": "en", "text": "It is"} for seed in (0, 1)]
GOLDEN_INPUTS = {
    "text": {"prompt": "It is what", "steps": 1},
    "decision": {"request": REQUEST | {"questions": {"angry": REQUEST["questions"]["angry"]}}},
    "embedding": {"prompt": "It is"},
    "classification": {"prompt": "It is"},
    "rerank": {"query": "What?", "document": "It"},
    "speech": {"audio": noise(3000), "steps": 1},
}


@pytest.fixture(autouse=True)
def exact_float32():
    """A real GPU convolves in TF32 by default."""
    with true_float32():
        yield


@pytest.fixture(scope="module")
def pair(tiny):
    """A model on the CPU, and the same one on other devices."""

    @cache
    def load(architecture, split):
        options = SPLITS[split]
        if (architecture, split) == ("cohere_asr", "to and fro"):
            options = {"device": SPEECH_SPLIT}
        placed = refzoo.load(tiny(architecture), **options)
        assert (len(set(placed.devices.values())) > 1) == (split != "whole")
        return refzoo.load(tiny(architecture)), placed

    return load


every_model = pytest.mark.parametrize("architecture", [*FAMILIES, *HEADS])
every_split = pytest.mark.parametrize("split", SPLITS)


@every_model
@every_split
def test_it_runs_and_saves(pair, tmp_path, architecture, split):
    on_cpu, placed = pair(architecture, split)
    close(outputs(placed), outputs(on_cpu), 5e-5)
    if placed.task == "text":
        for sampling in ({}, {"temperature": 1.0, "top_p": 0.9, "seed": 1}):
            assert placed.generate(PROMPTS, 4, **sampling) == on_cpu.generate(PROMPTS, 4, **sampling)
        assert placed.score("It is", " what").total == pytest.approx(on_cpu.score("It is", " what").total, abs=1e-4)
    if placed.task == "speech":
        clips = [noise(5000), noise(9000, 1)]
        assert placed.transcribe(clips, max_new_tokens=4) == on_cpu.transcribe(clips, max_new_tokens=4)
    name, quant = ("folder", "bf16") if architecture == "mistral" else ("model.gguf", "q8_0")
    saved = [model.save(tmp_path / own / name, quant) for own, model in (("placed", placed), ("cpu", on_cpu))]
    close(*map(refzoo.load_state_dict, saved), 0)


@every_model
@every_split
def test_a_golden_is_the_cpus_and_replays(pair, tmp_path, architecture, split):
    on_cpu, placed = pair(architecture, split)
    given = GOLDEN_INPUTS[placed.task]
    expected = refzoo.golden(on_cpu, tmp_path / "cpu", **given)
    made = refzoo.golden(placed, tmp_path / "gpu", **given)
    assert load_file(made).keys() == load_file(expected).keys()
    assert refzoo.assert_matches(expected, made, model=placed).method == "replay"
    assert refzoo.assert_matches(made, expected).method == "replay"
    with safe_open(made, "pt") as file:
        (about,) = map(json.loads, file.metadata().values())
    assert set(about["device"].split(", ")) == set(map(str, placed.devices.values()))


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_moe", *HEADS])
def test_a_search_for_a_cause_tries_every_mistake_there(pair, tmp_path, monkeypatch, architecture):
    tried = set()

    def once(diagnosis, trial, run=Diagnosis._try):
        """Each listed mistake, and one of each kind that a rule derives. All their variants would take minutes."""
        kind = trial.mistake if trial.mistake in MISTAKES else re.sub(r"\S*[._]\S*", "", trial.mistake.cause)
        is_new = kind not in tried
        tried.add(kind)
        return run(diagnosis, trial) if is_new else Outcome(trial)

    monkeypatch.setattr(Diagnosis, "_try", once)
    on_cpu, placed = pair(architecture, "to and fro")
    golden = refzoo.golden(on_cpu, tmp_path / "golden", **GOLDEN_INPUTS[placed.task])
    key = next(key for key in load_file(golden) if key.endswith("layers.0") and not key.startswith("step."))
    right = load_file(golden)[key]
    wrong = {key: right + torch.randn(right.shape, generator=torch.Generator().manual_seed(0))}
    report = refzoo.compare(golden, wrong, model=placed)
    assert (report.first_failure, report.likely_cause[:16]) == (key, "No known mistake")
    assert len(tried) > 50


TRAININGS = [
    *((family, "lora", None, CHATS) for family in FAMILIES),
    ("qwen3", "full", None, CHATS),
    ("qwen3_5_moe", "full", None, CHATS),
    ("qwen3", "head", "decision", DECISIONS[:2]),
    ("decision2", "lora", None, DECISIONS[:2]),
    ("llama", "lora", "classification", LABELLED),
    ("cohere_asr", "lora", None, SPOKEN),
]


@pytest.mark.parametrize(("architecture", "method", "task", "rows"), TRAININGS, ids=lambda value: f"{value}"[:14])
@every_split
def test_it_trains_to_the_cpus_weights(pair, tmp_path, architecture, method, task, rows, split):
    settings = {"epochs": 2, "lr": 1e-3, "eval_data": rows, "gradient_checkpointing": split == "split"}
    expected, result = (
        refzoo.finetune(model, rows, tmp_path / str(number), method, task, **settings)
        for number, model in enumerate(pair(architecture, split))
    )
    assert result.last_epoch_loss < result.first_epoch_loss
    assert result.last_epoch_loss == pytest.approx(expected.last_epoch_loss, rel=1e-4)
    assert result.export["largest_probability_change"] < 1e-4
    assert nmse(*(outputs(refzoo.load(run.output)) for run in (result, expected))) < 1e-7


def test_a_source_is_trained_where_it_is_told(tiny, tmp_path):
    seen = set()

    def note(module, inputs):
        if isinstance(module, RMSNorm):
            seen.add(inputs[0].device)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / "out", epochs=1, device={"": GPU}, gpu_layers=2)
    assert set(map(str, seen)) == {"cpu", GPU}


def test_an_export_that_finds_no_room_on_the_gpu_is_checked_on_the_cpu(pair, tmp_path, monkeypatch):
    _, placed = pair("qwen3", "split")
    monkeypatch.setattr(memory, "free_memory", lambda device: 2**40 if device.type == "cpu" else 0)
    assert refzoo.finetune(placed, CHATS, tmp_path / "out", max_steps=1).export["largest_probability_change"] < 1e-4


def test_what_autocast_narrows_is_widened_for_another_kind_of_device(pair):
    """The CPU's autocast stands in for CUDA's."""
    on_cpu, placed = pair("cohere_asr", "split")
    with torch.autocast("cpu", torch.bfloat16):
        narrowed = outputs(placed)
    assert 0 < nmse(narrowed, outputs(on_cpu)) < 1e-2


def test_a_launcher_refuses_a_spread_model(pair, tiny, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for model, options in ((pair("qwen3", "split")[1], {}), (tiny("qwen3"), {"device": "auto"})):
        with pytest.raises(refzoo.RefzooError, match="each process of a launcher has one device"):
            refzoo.evaluate(model, CHATS, shared=True, **options)


@pytest.mark.parametrize("split", ["whole", "split"])  # Autograd has a thread for only one simulated GPU.
def test_attribution_under_a_control_vector(pair, split):
    def shares(model):
        with refzoo.patch(model.module, refzoo.control_vector(model, PROMPTS[0], PROMPTS[1:]).patch(0.5)):
            return refzoo.logit_attribution(model, PROMPTS, 7).heads

    close(*map(shares, pair("qwen3_5_moe", split)), 1e-4)


@every_split
def test_the_tools_for_exploring(pair, split):
    def explore(text, decider):
        clean, corrupted = [1, 2, 3], [1, 5, 3]
        effects = refzoo.patching_effects(text, clean, corrupted, "model.layers.*", lambda logits: logits[-1, 7])
        (activations,) = text.activations([clean], "model.layers.*")
        with refzoo.patch(text.module, {"model.layers.0": activations["model.layers.0"][None]}):
            patched = text.logits(corrupted)
        for plot in (plots.logit_lens, plots.chosen_experts, plots.decay):
            plot(text, clean)
        plots.attention(text, clean, 1)
        plots.expert_load(text, [clean])
        plots.decision_terms(decider, "It is", REQUEST["questions"]["team"])
        plt.close("all")
        explained = decider.explain("It is", REQUEST["questions"]["angry"])
        same_json(decider.system_one(**REQUEST), pair("decision2", split)[0].system_one(**REQUEST))
        return effects.effects, patched.cpu(), explained.weights

    on_cpu, placed = map(explore, pair("qwen3_5_moe", split), pair("decision2", split))
    for ours, expected in zip(placed, on_cpu, strict=True):
        close(ours, expected, 1e-4)


def test_a_planted_cpu_tensor_fails(pair, monkeypatch):
    _, placed = pair("qwen3", "whole")
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: x * torch.ones(x.shape[-1]))
    with pytest.raises(RuntimeError, match="same device"):
        placed.generate(PROMPTS, 1)


@pytest.mark.parametrize("architecture", ["qwen3", *HEADS])
def test_an_id_past_the_embedding_never_reaches_the_gpu(pair, tmp_path, architecture):
    on_cpu, _ = pair(architecture, "whole")
    config = on_cpu.config
    backbone = getattr(config, "backbone", None)
    fewer = {"backbone": type(backbone)(**vars(backbone) | {"vocab_size": 3})} if backbone else {"vocab_size": 3}
    module = type(on_cpu.module)(type(config)(**vars(config) | fewer)).eval().to(GPU)
    small = type(on_cpu)(module, on_cpu.tokenizer)
    given = GOLDEN_INPUTS[small.task]
    golden = refzoo.golden(on_cpu, tmp_path / "golden", **given)
    rows = {"text": CHATS, "decision": DECISIONS, "speech": SPOKEN}.get(small.task)
    attempts = [
        lambda: refzoo.golden(small, tmp_path / "other", **given),
        lambda: refzoo.compare(golden, golden, model=small),
        *([lambda: refzoo.evaluate(small, rows)] if rows else []),
        *([lambda: small.transcribe(noise(3000))] if small.task == "speech" else []),
        *([lambda: outputs(small)] if small.task not in ("speech", "decision") else []),
    ]
    for attempt in attempts:
        with pytest.raises(refzoo.RefzooError, match=r"vocabulary|embedding lacks|ids must|token id"):
            attempt()
