"""The contract of a backbone, over every family in the registry, under each head."""

import copy
import re
import warnings
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import refzoo
import toy_family  # noqa: F401
from helpers import DEVICES, REQUEST, close, nmse, outputs
from refzoo.batching import pad_right
from refzoo.decision.branches import option_logits
from refzoo.decision.questions import Row
from refzoo.fast.fused.fusions import BLOCKS
from refzoo.loaders.families import FAMILIES
from refzoo.loaders.registry import architecture_of
from refzoo.tiny_models import tiny_model
from training_data import CHATS, DECISIONS

pytestmark = pytest.mark.filterwarnings("ignore:no other runtime", "ignore:the score bias", "ignore:upstream llama.cpp")
IDS = torch.randint(400, (3, 70), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [IDS[0], IDS[1][:1], IDS[2][:33]]
# A family's tiny config leaves out whatever else the family can do.
BACKBONES = {name: family.tiny for name, family in FAMILIES.items()} | {
    "qwen3_moe, mixed": replace(
        FAMILIES["qwen3_moe"].tiny, norm_topk_prob=False, mlp_only_layers=(0,), sliding_window=7
    ),
}


@pytest.fixture(scope="module", params=BACKBONES)
def family(request):
    return request.param


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


def under(head, family, device="cpu"):
    backbone = BACKBONES[family]
    if head == "text":
        model = tiny_model(backbone.model_type, **vars(backbone))
    else:  # There is then no output matrix that could be apart from the embedding.
        model = tiny_model(head, backbone=replace(backbone, tie_word_embeddings=True))
    model.module.to(device)
    return model


def fits_a_gguf(model):
    return not architecture_of(model.config).lost_in_gguf(model.config)


@pytest.fixture(scope="module")
def language(family, device):
    return under("text", family, device)


@pytest.fixture(scope="module", params=["text", "decision2"])
def files(request, family, tmp_path_factory):
    """The model, and its files by type. Where a GGUF would lose its maths, folders stand in."""
    root = tmp_path_factory.mktemp(family)
    model = under(request.param, family)
    folder = model.save(root / "folder")
    if fits_a_gguf(model):
        return model, {None: folder, "f32": model.save(root / "f32.gguf"), "low": model.save(root / "low.gguf", "q8_0")}
    with pytest.raises(refzoo.RefzooError, match="save a folder"):
        model.save(root / "f32.gguf")
    return model, {None: folder, "f32": folder, "low": model.save(root / "low", "bf16")}


def same_logits(ours, theirs):
    assert nmse(ours.cpu(), theirs.cpu()) < 1e-10


@pytest.mark.parametrize("piece", [1, 16, 512])
@torch.no_grad()
def test_cached_padded_and_in_pieces_equals_one_pass_alone(language, piece):
    step = refzoo.CachedStep(language.module, [len(row) for row in PROMPTS], piece)
    logits = [step(pad_right(PROMPTS, device=language.device))]
    logits += [step(torch.full((3, 1), token, device=language.device)) for token in (5, 6)]
    for index, row in enumerate(PROMPTS):
        same_logits(torch.stack(logits)[:, index], language.logits([*row, 5, 6])[-3:])


@torch.no_grad()
def test_padding_that_a_mask_marks_reaches_no_token(language):
    real = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 0]], device=language.device).bool()
    ids = torch.tensor([IDS[0][:8]], device=language.device)
    logits = language.module(ids, (real.cumsum(1) - 1).clamp(min=0), real)
    same_logits(logits[real], language.logits(ids[real]))


@torch.no_grad()
def test_a_long_pass_in_parts_equals_the_whole(language):
    ids = IDS[0] * 16
    with refzoo.capture(language.module, "*.attend") as seen:
        whole = language.logits(ids)
    assert all(len(calls) == 1 for calls in seen.values())
    same_logits(language.logits(ids), whole)


@torch.no_grad()
def test_a_cache_is_restored_to_its_copy(language):
    def run(ids, cache):
        return language.module(torch.tensor([ids], device=language.device), cache=cache)[0]

    cache = language.module.new_cache(1, 64)
    run(IDS[0][:30], cache)
    saved = cache.copy()
    for branch in (IDS[1][:9], IDS[2][:5], IDS[1][:9]):
        same_logits(run(branch, cache), language.logits(IDS[0][:30] + branch)[30:])
        cache.restore(saved)
    if cache.can_rewind:
        cache.rewind(10)
        same_logits(run(IDS[1][:4], cache), language.logits(IDS[0][:10] + IDS[1][:4])[10:])
    else:
        with pytest.raises(refzoo.RefzooError, match=r"cannot rewind.*cache\.copy"):
            cache.rewind(10)


@torch.no_grad()
def test_a_mask_over_branches_is_obeyed_or_refused(language):
    ids = torch.tensor([IDS[0][:6]], device=language.device)
    hides_the_first = torch.ones(1, 6, 6, device=language.device).tril().bool()
    hides_the_first[0, 1:, 0] = False
    if language.module.model.obeys_masks:
        same_logits(language.module(ids, mask=hides_the_first)[0, 1:], language.logits(IDS[0][1:6]))
    else:
        with pytest.raises(refzoo.RefzooError, match="recurrent"):
            language.module(ids, mask=hides_the_first)


@pytest.mark.parametrize("piece", [8, 512])
@torch.no_grad()
def test_branched_equals_alone_and_the_trunk_runs_once(family, device, piece):
    module = under("decision2", family, device).module.double()  # Rounding then hides no leak, however small.
    rows = [Row(IDS[0][:40] + IDS[1][start:stop], [41, 43]) for start, stop in ((0, 30), (30, 36), (40, 49))]
    requests = [rows, [Row(IDS[2][:12], [3, 7, 9])], [Row(IDS[2][:5], [1, 2])]]
    with refzoo.capture(module, "model.norm") as seen:
        results = option_logits(module, requests, piece)
    assert sum(states.shape[1] for states in seen["model.norm"]) <= 40 + 45 + 12 + 5
    for asked, logits in zip(requests, results, strict=True):
        for row, branched in zip(asked, logits, strict=True):
            parts = (torch.tensor([part], device=device) for part in (row.ids, row.option_rows, row.query_row))
            close(branched, module(*parts)[0], 1e-11)


@pytest.mark.parametrize("quant", [None, "f32"])
def test_saved_equals_loaded(files, quant):
    model, paths = files
    loaded = refzoo.load(paths[quant])
    assert loaded.config == model.config
    assert nmse(outputs(loaded), outputs(model)) < 1e-10
    assert refzoo.inspect(paths[quant]).refusal is None


def test_packed_equals_dense(files):
    dense, packed = (refzoo.load(files[1]["low"], packed=packed) for packed in (False, True))
    assert packed.packed
    assert nmse(outputs(packed), outputs(dense)) < 1e-10


@pytest.mark.filterwarnings("ignore:transformers has no classifier")
@pytest.mark.parametrize("head", ["embedder", "reranker", "classifier"])
def test_a_pooled_head_is_the_same_padded_alone_and_saved(family, head, tmp_path):
    model = under(head, family)
    exact = copy.deepcopy(model.module).double().requires_grad_(False)  # Rounding then hides no leak, however small.
    padded = exact(pad_right(PROMPTS), torch.tensor([len(row) for row in PROMPTS]))
    close(padded, torch.cat([exact(torch.tensor([row])) for row in PROMPTS]), 1e-11)
    for name in ("folder", "f32.gguf") if fits_a_gguf(model) else ("folder",):
        loaded = refzoo.load(model.save(tmp_path / name))
        assert loaded.config == model.config
        same_logits(outputs(loaded), outputs(model))


@pytest.mark.parametrize("packed", [False, True])
def test_fused_equals_the_modules_or_says_that_it_falls_back(family, packed, tmp_path):
    model = under("text", family)
    if packed:
        low = model.save(tmp_path / "low.gguf", "q8_0") if fits_a_gguf(model) else model.save(tmp_path / "low", "bf16")
        model = refzoo.load(low, packed=True, fused=False)
    expected = model.generate(PROMPTS, 6)
    model.fused = True
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert model.generate(PROMPTS, 6) == expected
    assert all("has no fused form" in str(warning.message) for warning in said)
    is_known = all(type(block) in BLOCKS for block in model.module.model.layers)
    assert len(said) == (0 if is_known else 1)


def test_a_golden_replays_and_finds_a_fault(files, tmp_path):
    model, paths = files
    given = {"prompt": "It is what you have", "steps": 2} if model.task == "text" else {"request": REQUEST}
    patterns = ["model.layers.*", "model.layers.*.*_attn"]
    golden = refzoo.golden(paths["f32"], tmp_path / "golden", **given, patterns=patterns)
    tensors = load_file(golden)
    assert refzoo.assert_matches(golden, tensors).method == "replay"
    key = "model.layers.1.self_attn"
    assert refzoo.compare(golden, tensors | {key: tensors[key] * 1.01}).first_failure == key


def test_a_float64_golden_rounds_nothing_in_its_cache(family, tmp_path):
    model = under("text", family)
    golden = load_file(refzoo.golden(model, tmp_path / "golden", prompt=IDS[0][:5], steps=1, dtype="float64"))
    model.module.double()
    uncached = model.logits([*IDS[0][:5], int(golden["lm_head"][-1].argmax())])
    assert nmse(golden["step.0.lm_head"], uncached[-1:]) < 1e-24


@pytest.mark.parametrize("task", ["text", "decision"])
def test_lora_trains_every_block_and_exports(family, task, tmp_path):
    base = under("text", family)
    out = tmp_path / ("out.gguf" if fits_a_gguf(base) else "out")
    result = refzoo.finetune(base, CHATS if task == "text" else DECISIONS[:2], out, task=task, lr=1e-3)
    assert result.last_epoch_loss < result.first_epoch_loss
    assert result.export["largest_probability_change"] < 1e-4
    tuned = refzoo.load(out).module.model.layers
    changed = Counter()
    for path, layer in base.module.model.layers.named_modules():
        if isinstance(layer, torch.nn.Linear):
            role = re.sub(r"experts\.\d+", "experts", path)  # An expert that no scored token chose learns nothing.
            changed[role] += not torch.equal(layer.weight, tuned.get_submodule(path).weight)
    assert [role for role, count in changed.items() if not count] == []
