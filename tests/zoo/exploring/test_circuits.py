"""Patching over lists of pairs, direct logit attribution, the lens on one token, and control vectors."""

import copy
from functools import cache

import gguf
import pytest
import torch
from matplotlib import pyplot
from transformers import AutoModelForCausalLM

import refzoo
import toy_family
from helpers import REQUEST, close, nmse, noise
from oracles import tool
from refzoo import RefzooError, plots
from refzoo.loaders.families import FAMILIES
from refzoo.tiny_models import tiny_model

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 16}
CLEANS = [[5, 6, 7, 8], [9, 10], [11, 12, 13, 14]]
CORRUPTEDS = [[5, 60, 7, 8], [90, 10], [11, 12, 130, 14]]
METRICS = [lambda logits, token=token: logits[-1, token] - logits[-1, 0] for token in (3, 4, 5)]
TEAM = REQUEST["questions"]["team"]


@cache
def small(architecture):
    return tiny_model(architecture, **SMALL)


def small_decider(backbone="qwen3", **settings):
    return tiny_model("decision2", backbone=small(backbone).config, head_dim=16, **settings)


def request(state, question=TEAM):
    return {"state": state, "questions": {"q": question}}


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize(
    ("architecture", "pattern", "by"),
    [("qwen3", "*.attend", "both"), ("qwen3_moe", "*.mlp", "position"), ("qwen3_5", "*.0.*.readout", "head")],
)
def test_a_list_of_pairs_equals_each_alone(architecture, pattern, by, estimate):
    model, options = small(architecture), {"by": by, "estimate": estimate}
    found = refzoo.patching_effects(model, CLEANS, CORRUPTEDS, pattern, METRICS, batch_size=5, **options)
    pairs = zip(CLEANS, CORRUPTEDS, METRICS, strict=True)
    alone = [refzoo.patching_effects(model, *pair, pattern, metric, **options) for *pair, metric in pairs]
    for own, expected in zip(found.each, alone, strict=True):
        assert expected.effects.abs().max() > 1e-2
        close(own.effects, expected.effects, 1e-4)
        assert (own.clean, own.corrupted) == pytest.approx((expected.clean, expected.corrupted), abs=1e-4)
        assert own.labels == expected.labels
    close(found.effects[..., -2:], sum(one.effects[..., -2:] for one in alone) / 3, 1e-4)
    if by != "head":  # The short pair lacks the first two positions.
        close(found.effects[..., :2], (alone[0].effects + alone[2].effects)[..., :2] / 2, 1e-4)
        assert found.labels == ["[-4]", "[-3]", "[-2]", "[-1]"]
    assert found.clean == pytest.approx(sum(one.clean for one in alone) / 3, abs=1e-4)
    assert "means of 3 pairs" in found._repr_html_()
    assert plots.patching(found).images[0].get_array().size == found.effects.numel()


def test_patching_by_head_and_position_equals_a_patch_by_hand():
    model, path = small("qwen3"), "model.layers.0.self_attn.attend"
    found = refzoo.patching_effects(model, CLEANS[0], CORRUPTEDS[0], path, METRICS[0], by="both")
    (good,) = model.activations(CLEANS[:1], path)
    expected = torch.zeros(1, 4, 4)
    for head, position in torch.cartesian_prod(torch.arange(4), torch.arange(4)).tolist():
        chosen = torch.zeros(4, 64, dtype=torch.bool)
        chosen[position, 16 * head : 16 * head + 16] = True
        with refzoo.patch(model.module, {path: lambda x, chosen=chosen: good[path].where(chosen, x)}):
            expected[0, head, position] = METRICS[0](model.logits(CORRUPTEDS[0])) - found.corrupted
    close(found.effects, expected, 1e-5)


def test_pairs_share_passes_and_a_users_patch_is_applied_once():
    model, calls = small("qwen3"), []
    with refzoo.patch(model.module, {"model.norm": lambda x: calls.append(len(x)) or 2 * x + 1}):
        found = refzoo.patching_effects(model, [CLEANS[0]] * 10, [CORRUPTEDS[0]] * 10, "model.norm", METRICS[0])
    assert calls == [10, 10, 30]  # The first token is the same in both runs.
    close(found.recovered, torch.tensor([[0.0, 0, 0, 1]]), 1e-4)


def test_lists_of_every_kind_of_input():
    def count(model, clean, corrupted, pattern="model.norm"):
        return len(refzoo.patching_effects(model, clean, corrupted, pattern, torch.sum, estimate=True).each)

    reranker = tiny_model("reranker", backbone=small("qwen3").config)
    assert count(reranker, ["a", "b"], ["a", "c"]) == 1
    assert count(reranker, [("a", "b")] * 2, [("a", "c")] * 2) == 2
    assert count(small("qwen3"), list(torch.tensor([5, 6]).numpy()), torch.tensor([5, 7])) == 1
    assert count(small("qwen3"), ("a", "a it"), ("b", "b it")) == 2
    angry = REQUEST["questions"]["angry"]
    assert count(small_decider(), *([request(state), request(state, angry)] for state in "ab")) == 2
    clips = [(noise(4000, seed), 16_000) for seed in range(2)]
    assert count(tiny_model("cohere_asr"), *clips, "model.decoder.norm") == 1
    for message, arguments in {
        "3 inputs, and corrupted 2": (CLEANS, CORRUPTEDS[:2], "*.mlp", torch.sum),
        "pair 1: clean has 2 tokens": (CLEANS[:2], [CORRUPTEDS[0]] * 2, "*.mlp", torch.sum),
        "one for each pair": (CLEANS, CORRUPTEDS, "*.mlp", METRICS[:2]),
        r"corrupted\[1\]": (["a", "b"], ["a", ""], "*.mlp", torch.sum),
        "empty": ([], [], "*.mlp", torch.sum),
    }.items():
        with pytest.raises(RefzooError, match=message):
            refzoo.patching_effects(small("qwen3"), *arguments)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5", "qwen3_moe", "llama"])
@torch.no_grad()
def test_attribution_equals_a_hand_computation_on_transformers(architecture, tmp_path):
    biases = {"attention_bias": True, "mlp_bias": True} if architecture == "llama" else {}
    model = tiny_model(architecture, **SMALL, **biases)
    theirs = AutoModelForCausalLM.from_pretrained(model.save(tmp_path / "model"))
    inputs, outputs = {}, {}

    def keep(module, given, output):
        inputs[module], outputs[module] = given[0][0, -1], (output[0] if isinstance(output, tuple) else output)[0, -1]

    mixers = {path: part for path, part in theirs.named_modules() if path.endswith(("self_attn", "linear_attn"))}
    projections = {path: getattr(part, "o_proj", None) or part.out_proj for path, part in mixers.items()}
    mlps = {path: part for path, part in theirs.named_modules() if path.endswith(".mlp")}
    for part in (*projections.values(), *mlps.values(), theirs.model.norm, theirs.model.embed_tokens):
        part.register_forward_hook(keep)

    found = refzoo.logit_attribution(model, CLEANS, [(3, 4), 5, (6, 7)])
    head = theirs.lm_head.weight
    for ids, row, own in zip(CLEANS, (head[3] - head[4], head[5], head[6] - head[7]), found.each, strict=True):
        theirs(torch.tensor([ids]))
        norm = theirs.model.norm
        gain = 1 + norm.weight if architecture == "qwen3_5" else norm.weight
        direction = row * gain / (inputs[norm].square().mean() + model.config.rms_norm_eps).sqrt()
        assert own.value == pytest.approx(float(outputs[norm] @ row), abs=1e-4)
        assert own.embedding == pytest.approx(float(outputs[theirs.model.embed_tokens] @ direction), abs=1e-4)
        assert own.mlps == pytest.approx(
            {path: float(outputs[mlp] @ direction) for path, mlp in mlps.items()}, abs=1e-4
        )
        assert own.heads.keys() == projections.keys()
        for path, layer in projections.items():
            count = model.config.linear_num_value_heads if "linear" in path else 4
            heads = zip(layer.weight.chunk(count, 1), inputs[layer].chunk(count), strict=True)
            close(own.heads[path], torch.stack([weight @ z @ direction for weight, z in heads]), 1e-4)
        added = sum(float(layer.bias @ direction) for layer in projections.values() if layer.bias is not None)
        assert own.remainder == pytest.approx(added, abs=1e-4)
    assert found.remainder == pytest.approx(sum(one.remainder for one in found.each) / 3, abs=1e-5)
    close(found.heads[path], sum(one.heads[path] for one in found.each) / 3)


@pytest.mark.parametrize("architecture", sorted({*FAMILIES, toy_family.ToyConfig.model_type}))
def test_the_shares_leave_nothing_over_in_every_family(architecture):
    model = small(architecture)
    with torch.inference_mode():
        found = refzoo.logit_attribution(model, "It is", " the")
    assert found.value == pytest.approx(float(model.logits("It is")[-1, model.tokenizer.encode(" the")[0]]), abs=1e-5)
    assert len(found.heads) == len(found.mlps) == model.config.num_hidden_layers
    assert abs(found.remainder) < 1e-4
    assert all(weight.grad is None for weight in model.module.parameters())


def test_attribution_on_packed_weights(tiny):
    packed, dense = (
        refzoo.logit_attribution(refzoo.load(tiny("qwen3", "q8_0"), packed=way), CLEANS[0], 3) for way in (True, False)
    )
    torch.testing.assert_close(packed.heads, dense.heads, atol=1e-4, rtol=0)
    assert packed.mlps == pytest.approx(dense.mlps, abs=1e-4)


def without_biases(model):
    for name, weight in model.module.named_parameters():
        if name.endswith(".bias"):
            weight.data.zero_()
    return model


@pytest.mark.parametrize("backbone", ["qwen3", "qwen3_5"])
def test_an_options_lead_is_all_shared_out_but_for_the_biases(backbone):
    model = without_biases(small_decider(backbone, score_bias={3: (4.0, -3.0, 0.0)}, temperatures={"score": 2.5}))
    urgency = REQUEST["questions"]["urgency"]
    team, score = refzoo.logit_attribution(model, [request("a"), request("a", urgency)], ["billing", (0, 1)]).each
    returns, billing, tech = model.explain("a", TEAM, method="gradient").logits.tolist()
    assert team.value == pytest.approx(billing - max(returns, tech), abs=1e-5)
    assert abs(team.remainder) < 1e-5 < abs(team.value) / 100
    assert score.remainder == pytest.approx(7 / 2.5, abs=1e-5)


def test_an_options_shares_equal_a_hand_computation():
    model = small_decider()
    (row,) = model.rows("a", {"q": TEAM}).values()
    mlp, head = "model.layers.0.mlp", model.module.head
    seen = model.activations([request("a")], mlp, "model.layers.1", "model.norm")[0]["q"]

    def through_norms(place, norm):
        """The state, and the MLP's part of it."""
        scale = (seen["model.layers.1"][place].square().mean() + 1e-6).sqrt()
        part, state = seen[mlp][place] * model.module.model.norm.weight / scale, seen["model.norm"][place]
        return norm(state), (part - part.mean()) * norm.weight / (state.var(correction=0) + norm.eps).sqrt()

    def share(option):
        c, dc = through_norms(row.option_rows[option], head.candidate_norm)
        q, dq = through_norms(row.query_row, head.query_norm)
        bilinear = (head.key(dc) @ head.query(q) + head.key(c) @ head.query(dq)) / 2 / 16**0.5
        gate = torch.special.ndtr(head.candidate_mlp(c) + head.query_mlp(q))
        return (bilinear + head.scalar(gate * (head.candidate_mlp.weight @ dc + head.query_mlp(dq)))).item()

    found = refzoo.logit_attribution(model, request("a"), ("returns", "tech"))
    assert found.mlps[mlp] == pytest.approx(share(0) - share(2), abs=1e-5)


def test_attribution_for_labels_answers_and_speech():
    classifier = tiny_model("classifier", backbone=small("qwen3").config, labels=("a", "b"))
    found = refzoo.logit_attribution(classifier, "It is", "b")
    assert (found.value, found.remainder) == pytest.approx((float(classifier.logits(["It is"])[0].diff()), 0), abs=1e-4)
    reranker = tiny_model("reranker", backbone=small("qwen3").config)
    found = refzoo.logit_attribution(reranker, ("a", "b"), "no")
    assert found.value == pytest.approx(float(reranker.answer_logits("a", ["b"])[0].diff()), abs=1e-4)
    found = refzoo.logit_attribution(without_biases(tiny_model("cohere_asr")), noise(4000), 3)
    assert (len(found.heads), abs(found.remainder) < 1e-4) == (2 * len(found.mlps), True)


def test_attribution_holds_under_a_patch():
    model, mixer = small("qwen3"), "model.layers.1.self_attn"

    def under(changes):
        with refzoo.patch(model.module, changes):
            found = refzoo.logit_attribution(model, CLEANS[0], 3)
            assert found.value == pytest.approx(float(model.logits(CLEANS[0])[-1, 3]), abs=1e-5)
        return found

    def without_first_head(x):
        x[..., :16] = 0
        return x

    found = under({f"{mixer}.attend": without_first_head, "*.0.mlp": lambda x: x.mul_(3)})
    assert (found.heads[mixer] == 0).tolist() == [True, False, False, False]
    assert abs(found.remainder) < 1e-4
    found = under({mixer: torch.zeros(32), "model.layers.0": lambda x: x / 2, "model.norm": torch.neg})
    assert not found.heads[mixer].any()
    assert abs(found.remainder) < 1e-4

    shift, norm = torch.linspace(-1, 1, 32), model.module.model.norm
    with refzoo.capture(model.module, "model.layers.1") as seen:
        found = under({"model.layers.0": lambda x: x + shift})
    scale = seen["model.layers.1"][-1][0, -1].square().mean().sqrt()
    added = model.module.lm_head(shift * norm.weight / scale)[3]
    assert found.remainder == pytest.approx(added.item(), abs=1e-4)
    for change in (shift, torch.Tensor.detach):
        with pytest.raises(RefzooError, match="no direct path"):
            under({"model.layers.0": change})


def test_bad_attributions_are_refused_and_results_show_themselves():
    model = small("qwen3")
    other_norm, shared = copy.deepcopy(model), copy.deepcopy(model)
    other_norm.module.model.norm = torch.nn.Tanh()
    shared.module.model.layers[1] = shared.module.model.layers[0]
    for message, arguments in {
        "not one token": (model, "a", " the of"),
        "from 0 to 511": (model, "a", 512),
        "whole number": (model, "a", -1),
        "tuple of two": (model, "a", [3, 4]),
        "not of 3": (model, "a", (3, 4, 5)),
        "one of returns, billing": (small_decider(), request("a"), "sales"),
        "no logits": (tiny_model("embedder", backbone=model.config), "a", 0),
        "cannot freeze": (other_norm, "a", 0),
        "several paths": (shared, "a", 0),
    }.items():
        with pytest.raises(RefzooError, match=message):
            refzoo.logit_attribution(*arguments)
    for result in (refzoo.logit_attribution(model, CLEANS, 3), refzoo.control_vector(model, "a", "b")):
        assert "model.layers.1" in result._repr_html_()
        assert len(repr(result)) < 200


def test_the_lens_follows_a_token():
    model = small("qwen3")
    (token,) = model.tokenizer.encode(" the")
    ax = plots.logit_lens(model, CLEANS[0], token=" the")
    logits = model.logits(CLEANS[0])
    close(torch.tensor(ax.images[0].get_array().data[-1]), logits.softmax(-1)[:, token], 1e-7)
    ranks = [row.argsort(descending=True).tolist().index(token) + 1 for row in logits]
    assert [int(text.get_text().split()[0]) for text in ax.texts[-4:]] == ranks


def test_a_control_vector_is_the_mean_difference_at_the_last_token():
    model = tiny_model("qwen3_5", **SMALL)
    vector = refzoo.control_vector(model, CLEANS, CORRUPTEDS[:2])
    assert list(vector.directions) == list(range(1, model.config.num_hidden_layers))
    for layer, direction in vector.directions.items():
        path = f"model.layers.{layer}"
        ends = [[one[path][-1] for one in model.activations(side, path)] for side in (CLEANS, CORRUPTEDS[:2])]
        close(direction, sum(ends[0]) / 3 - sum(ends[1]) / 2, 1e-4)

    decider = small_decider()
    vector = refzoo.control_vector(decider, request("a"), request("b"), layers=[1])
    with refzoo.patch(decider.module, vector.patch()):
        (steered,) = decider.activations([request("b")], "model.layers.1")
    (positive,) = decider.activations([request("a")], "model.layers.1")
    close(steered["q"]["model.layers.1"][-1], positive["q"]["model.layers.1"][-1])


def test_a_control_vectors_file_and_refusals(tmp_path):
    model = small("qwen3")
    vector = refzoo.control_vector(model, "a", "b")
    for _ in range(2):
        reader = gguf.GGUFReader(vector.save(tmp_path / "v.gguf"))
    assert reader.fields["controlvector.model_hint"].contents() == "qwen3"
    assert {one.name: one.data.tolist() for one in reader.tensors} == {"direction.1": vector.directions[1].tolist()}
    with pytest.raises(RefzooError, match="not a control vector"):
        vector.save(model.save(tmp_path / "model.gguf"))
    with pytest.raises(RefzooError, match="holds no model"):
        model.save(tmp_path / "v.gguf")
    for layers in ([0, 1], [2], []):
        with pytest.raises(RefzooError, match="from 1 to 1"):
            refzoo.control_vector(model, "a", "b", layers=layers)
    with pytest.raises(RefzooError, match="finite"):
        vector.patch(float("nan"))
    wider = tiny_model("qwen3", **SMALL | {"hidden_size": 64})
    with pytest.raises(RefzooError, match="width 32"), refzoo.patch(wider.module, vector.patch()):
        wider.logits("a")


@pytest.mark.oracle
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"])
def test_llama_cpp_gives_our_steered_logits(architecture, tmp_path):
    config = refzoo.tiny_config(architecture)
    deep = config.with_layers(max(config.num_hidden_layers, 3))
    file = tiny_model(architecture, **vars(deep)).save(tmp_path / "model.gguf")
    model = refzoo.load(file)
    vector = refzoo.control_vector(model, ["It is", "You have it"], ["Not on this", "By that"])
    saved = vector.save(tmp_path / "v.gguf")
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1)
    for strength, flag in ((1, ("--control-vector", saved)), (-0.5, ("--control-vector-scaled", f"{saved}:-0.5"))):
        tool("llama-results", "-m", file, "-p", "It is what you have", "-o", tmp_path / "out.gguf", *exact, *flag)
        tensors = {one.name: torch.tensor(one.data) for one in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
        ids = tensors["tokens"].flatten().tolist()
        theirs = tensors["logits"].view(len(ids), -1)
        with refzoo.patch(model.module, vector.patch(strength)):
            assert nmse(model.logits(ids), theirs) < 1e-8
        assert nmse(model.logits(ids), theirs) > 1e-2
