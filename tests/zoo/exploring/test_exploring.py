"""Hooks in batches, activations, log-probabilities, gradients, patching and explanations."""

import json
import math
import warnings
from functools import cache

import pytest
import torch
from matplotlib import pyplot
from transformers import AutoModelForCausalLM

import refzoo
from helpers import REQUEST, TEXTS, close, noise
from refzoo import RefzooError, plots
from refzoo.decision.questions import parse_question
from refzoo.loaders.families import FAMILIES
from refzoo.tiny_models import tiny_model

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12, 13], [14, 15, 16, 17]]
BLOCK = "model.layers.1"
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 16}
URGENCY = REQUEST["questions"]["urgency"]
REQUESTS = [REQUEST, {"state": "Hi", "questions": {"angry": REQUEST["questions"]["angry"]}}]
INPUTS = {
    **dict.fromkeys(FAMILIES, PROMPTS),
    "embedder": TEXTS,
    "classifier": TEXTS,
    "reranker": [("What?", text) for text in TEXTS],
    "decision2": REQUESTS,
    "cohere_asr": [noise(4000), noise(6000), noise(4000, 1)],
}
model_of = cache(tiny_model)


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def test_a_hook_sees_the_callers_order_and_is_warned_once_a_call():
    model = model_of("qwen3")
    plain = [one.token_ids for one in model.generate(PROMPTS, 3)]

    def spoil_first_row(x):
        return torch.cat((-x[:1], x[1:]))

    with warnings.catch_warnings(record=True) as caught, refzoo.patch(model.module, {BLOCK: spoil_first_row}):
        warnings.simplefilter("always")
        model.generate(PROMPTS, 3)
        patched = [one.token_ids for one in model.generate(PROMPTS, 3)]
    assert [a == b for a, b in zip(plain, patched, strict=True)] == [False, True, True]
    assert ["do not end at index -1" in str(warning.message) for warning in caught] == [True, True]


def test_decisions_and_pooled_heads_keep_the_order_too():
    decider, classifier = model_of("decision2"), model_of("classifier")
    states = ["a b c d e f", "g", "h " * 400, "i j"]
    requests = [{"state": state, "questions": {"q": URGENCY}} for state in states]
    ends = []

    def note_ends(x, site):
        ends.extend(site.positions[site.last_prompt_token].tolist())
        return x

    with pytest.warns(UserWarning, match="padded"), refzoo.patch(decider.module, {BLOCK: note_ends}):
        decider.system_one_batch(requests)
    assert ends == [decider.rows(**request)["q"].query_row for request in requests]
    ends.clear()
    with pytest.warns(UserWarning, match="padded"), refzoo.patch(classifier.module, {BLOCK: note_ends}):
        classifier.classify(TEXTS)
    assert ends == [len(classifier.input_ids(text)) - 1 for text in TEXTS]


@pytest.mark.parametrize("architecture", INPUTS)
@pytest.mark.parametrize("has_state", [False, True])
def test_activations_equal_each_input_alone(architecture, has_state):
    model, inputs = tiny_model(architecture), INPUTS[architecture]
    model.module.double()  # The norm after the delta rule magnifies float32's rounding to over 1e-4.
    paths = model.activations(inputs[-1:], "**")[0]
    paths = paths["angry"] if architecture == "decision2" else paths
    paths = [path for path in paths if has_state == path.endswith(".state")]
    if not paths:
        assert has_state
        return
    together = model.activations(inputs, paths)
    for given, found in zip(inputs, together, strict=True):
        (alone,) = model.activations([given], paths, batch_size=1)
        torch.testing.assert_close(found, alone, atol=1e-9, rtol=0)


def test_activations_are_what_capture_sees_and_are_batched():
    model, calls = model_of("qwen3"), []
    with (
        model.module.model.register_forward_pre_hook(lambda *_: calls.append(1)),
        pytest.warns(UserWarning, match="pad"),
    ):
        found = model.activations(PROMPTS, BLOCK, "*.0.self_attn.attend.probs", "lm_head")
    with refzoo.capture(model.module, BLOCK, "*.0.self_attn.attend.probs", "lm_head") as seen:
        model.logits(PROMPTS[1])
    torch.testing.assert_close(found[1], {path: outputs[0][0] for path, outputs in seen.items()})
    assert len(calls) == 1
    assert all(values.untyped_storage().nbytes() == values.nbytes for values in found[1].values())
    decider = model_of("decision2")
    logits = decider.activations([REQUEST], "head")[0]["team"]["head"]
    close(logits.softmax(0), torch.tensor([*decider.system_one(**REQUEST).answers["team"]["probabilities"].values()]))
    for inputs, pattern, message in (
        ("Hi", BLOCK, "a list"),
        ([[]], BLOCK, "input 0"),
        (["Hi"], "model.rope", "one tensor"),
    ):
        with pytest.raises(RefzooError, match=message):
            model.activations(inputs, pattern)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
@torch.no_grad()
def test_log_probabilities_equal_transformers(tiny, architecture):
    model, theirs = refzoo.load(tiny(architecture)), AutoModelForCausalLM.from_pretrained(tiny(architecture))
    generations = model.generate(PROMPTS, 4, top_logprobs=3, temperature=2.0, seed=1)
    scores = model.score(PROMPTS, [one.token_ids for one in generations])
    for prompt, generation, score in zip(PROMPTS, generations, scores, strict=True):
        log_p = theirs(torch.tensor([prompt + generation.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = log_p.gather(1, torch.tensor(generation.token_ids)[:, None])[:, 0]
        close(torch.tensor([generation.logprobs, score.logprobs]), expected.expand(2, -1), 1e-4)
        assert score.total == pytest.approx(float(expected.sum()), abs=1e-3)
        assert [[best["id"] for best in step] for step in generation.top_logprobs] == log_p.topk(3).indices.tolist()


def test_score_takes_texts_lists_and_long_inputs():
    model = tiny_model("qwen3", **SMALL)
    the, of = model.score("It is", [" the", " of it"])
    assert (the.tokens, of.tokens) == ([" the"], [" of", " it"])
    assert the.total == pytest.approx(float(model.logits("It is")[-1].log_softmax(-1)[the.token_ids[0]]), abs=1e-5)
    assert model.score("It is th", "e").tokens == ["e"]
    ids = [(7 * place) % 400 for place in range(1100)]
    expected = model.logits(ids)[599:-1].log_softmax(-1).gather(1, torch.tensor(ids[600:])[:, None])[:, 0]
    close(torch.tensor(model.score(ids[:600], ids[600:]).logprobs), expected, 1e-4)
    for prompt, continuation in (("a", ""), (["a", "b"], ["c"]), ("a", [999])):
        with pytest.raises(RefzooError):
            model.score(prompt, continuation)


def test_several_samples(tiny, cli):
    model = model_of("qwen3")
    drawn = model.generate(PROMPTS[:2], 4, samples=3, temperature=1.0, seed=5)
    alone = [model.generate([prompt] * 3, 4, temperature=1.0, seed=5) for prompt in PROMPTS[:2]]
    assert drawn == alone
    assert len({tuple(one.token_ids) for one in drawn[0]}) == 3
    with pytest.raises(RefzooError, match="greedy"):
        model.chat("Hi", samples=2)
    flags = ("--samples", 2, "--temperature", 1, "--top-logprobs", 1, "--max-new-tokens", 2, "--json")
    assert [len(one["top_logprobs"]) for one in json.loads(cli("generate", tiny("qwen3"), "Hi", *flags).out)] == [2, 2]


@pytest.mark.parametrize("packed", [False, True])
def test_gradients_reach_captured_outputs_and_embeddings(tiny, packed):
    model = refzoo.load(tiny("qwen3", "q8_0"), packed=packed)
    model.module.requires_grad_(False)
    with refzoo.capture(model.module, "model.embed_tokens", keep_graph=True) as seen:
        model.logits(PROMPTS[0])[-1, 3].backward()
    (embeddings,) = seen["model.embed_tokens"]
    given = embeddings.detach().requires_grad_()
    model.module(given)[0, -1, 3].backward()
    close(given.grad, embeddings.grad)
    step = 1e-4 * given.grad / given.grad.norm()
    change = model.module((given + step).detach())[0, -1, 3] - model.module((given - step).detach())[0, -1, 3]
    assert float(change) == pytest.approx(2e-4 * float(given.grad.norm()), rel=0.02)
    assert not model.logits(PROMPTS[0]).requires_grad
    with pytest.raises(RefzooError, match="needs gradients"), refzoo.capture(model.module, BLOCK, keep_graph=True):
        model.generate("Hi", 1)


@pytest.mark.filterwarnings("ignore:a hook sees")
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
def test_steering_by_position_holds_in_batches_pieces_and_steps(architecture):
    model = tiny_model(architecture, hidden_size=32, intermediate_size=48)
    prompts = [[(7 * place) % 400 for place in range(length)] for length in (18, 520, 3)]

    def steer(x, site):
        assert site.path == "model.layers.0"
        return x + 2 * site.last_prompt_token[..., None] - 0.5 * (site.positions >= 20)[..., None]

    with refzoo.patch(model.module, {"model.layers.0": steer}):
        generations = model.generate(prompts, 5, top_logprobs=0)
    for prompt, generation in zip(prompts, generations, strict=True):
        shifts = torch.zeros(len(prompt) + len(generation.token_ids), 1)
        shifts[20:] -= 0.5
        shifts[len(prompt) - 1] += 2
        with refzoo.patch(model.module, {"model.layers.0": lambda x, shifts=shifts: x + shifts}):
            logits = model.logits(prompt + generation.token_ids)[len(prompt) - 1 : -1]
        close(torch.tensor(generation.logprobs), logits.log_softmax(-1).amax(-1), 1e-4)


def test_a_site_without_tokens_says_so():
    model = model_of("embedder")
    with (
        pytest.raises(RefzooError, match="no positions"),
        refzoo.patch(model.module, {"pool": lambda x, site: x * site.positions}),
    ):
        model.embed("Hi")


def margin(logits):
    return logits[-1, 3] - logits[-1, 4]


@pytest.mark.parametrize(
    ("architecture", "pattern", "by", "index"),
    [
        ("qwen3", "model.layers.*", "position", lambda part: (0, part)),
        ("qwen3", "*.attend", "head", lambda part: (..., slice(64 * part, 64 * part + 64))),
        ("qwen3", "*.probs", "head", lambda part: (0, part)),
        ("qwen3_moe", "*.mlp", "position", lambda part: (0, part)),
        ("qwen3_5", "*.readout", "head", lambda part: (0, slice(None), part)),
    ],
)
def test_exact_patching_equals_a_loop(architecture, pattern, by, index):
    model, clean, corrupted = model_of(architecture), [5, 6, 7, 8], [5, 60, 7, 8]
    found = refzoo.patching_effects(model, clean, corrupted, pattern, margin, by=by, batch_size=3)
    with refzoo.capture(model.module, pattern) as seen:
        assert found.clean == pytest.approx(float(margin(model.logits(clean))), abs=1e-5)
    expected = torch.zeros(len(seen), 4 if by == "position" else 8)
    for row, (path, (good,)) in enumerate(seen.items()):
        for part in range(expected.shape[1]):

            def put(x, good=good, part=part):
                x = x.clone()
                x[index(part)] = good[index(part)]
                return x

            with refzoo.patch(model.module, {path: put}):
                expected[row, part] = margin(model.logits(corrupted)) - found.corrupted
    close(found.effects, expected, 1e-4)
    assert plots.patching(found).images[0].get_array().shape == expected.shape


def test_an_estimate_is_exact_where_the_metric_is_linear_and_bad_studies_are_refused():
    model = model_of("qwen3")
    study = (model, [5, 6, 7], [5, 60, 7], "model.norm", margin)
    close(refzoo.patching_effects(*study, estimate=True).effects, refzoo.patching_effects(*study).effects, 1e-4)
    assert all(weight.grad is None for weight in model.module.parameters())
    refusals = {
        "equally many": ((model, [5], [5, 6], BLOCK, margin), {}),
        "no axis of heads": (study, {"by": "head"}),
        "one number": ((*study[:4], lambda logits: logits[-1]), {}),
        "keeps the gradient": ((*study[:4], lambda logits: margin(logits).item()), {"estimate": True}),
    }
    for message, (arguments, options) in refusals.items():
        with pytest.raises(RefzooError, match=message):
            refzoo.patching_effects(*arguments, **options)


@pytest.mark.parametrize("architecture", ["decision2", "classifier", "cohere_asr"])
def test_patching_the_whole_last_state_recovers_all(architecture):
    inputs = {
        "decision2": [{"state": state, "questions": {"q": URGENCY}} for state in ("a", "b")],
        "classifier": ["a it", "b it"],
        "cohere_asr": [noise(4000), noise(4000, 1)],
    }
    pattern = "model.decoder.norm" if architecture == "cohere_asr" else "model.norm"
    found = refzoo.patching_effects(
        model_of(architecture),
        *inputs[architecture],
        pattern,
        lambda out: out.flatten()[-1],
        estimate=architecture == "classifier",
    )
    assert float(found.recovered.sum()) == pytest.approx(1, abs=0.2 if architecture == "decision2" else 1e-2)


def test_the_estimate_follows_exact_patching_on_smollm2(smol):
    mary, john = (smol.tokenizer.encode(name)[0] for name in (" Mary", " John"))
    texts = [f"When Mary and John met, {name} gave a drink to" for name in ("John", "Mary")]
    study = (
        smol,
        *texts,
        [f"model.layers.{layer}" for layer in range(8, 30, 4)],
        lambda logits: logits[-1, mary] - logits[-1, john],
    )
    exact, estimated = (refzoo.patching_effects(*study, estimate=way).effects.flatten() for way in (False, True))
    assert torch.corrcoef(torch.stack((exact, estimated)))[0, 1] > 0.8


@pytest.mark.parametrize("backbone", ["qwen3", "qwen3_5"])
def test_an_explanation_adds_up_to_the_answer(backbone):
    settings = {"score_bias": {3: (4.0, -3.0, 0.0)}, "temperatures": {"score": 2.5}}
    model = tiny_model("decision2", backbone=FAMILIES[backbone].tiny, **settings)
    state = "It is <b>the</b> end"
    explanation = model.explain(state, URGENCY)
    shares = model.system_one(state, {"q": URGENCY}).answers["q"]["probabilities"]
    close(explanation.logits.softmax(0).float(), torch.tensor([*shares.values()]))
    close(sum(explanation.terms.values()), explanation.logits)
    assert explanation.terms["bias"].tolist() == [1.6, -1.2, 0.0]
    assert "".join(explanation.tokens).strip() == state
    assert "<b>" not in explanation._repr_html_()

    def log_odds(text):
        share = model.system_one(text, {"q": URGENCY}).answers["q"]["probabilities"][explanation.option]
        return math.log(share / (1 - share))

    weight = explanation.weights[explanation.tokens.index(" is")]
    assert float(weight) == pytest.approx(log_odds(state) - log_odds(state.replace(" is", "")), abs=1e-4)
    (sums,) = [line for line in plots.decision_terms(model, state, URGENCY).lines if line.get_label() == "sum"]
    close(torch.tensor(sums.get_xdata()).double(), explanation.logits - explanation.logits.mean(), 1e-4)
    assert list(parse_question(URGENCY).options) == explanation.options


def test_the_word_that_decides_is_ranked_first(tmp_path):
    generator = torch.Generator().manual_seed(0)
    fillers = ["the", "of", "and", "to", "in", "is", "it", "for"]

    def text(word):
        words = [fillers[index] for index in torch.randint(8, (5,), generator=generator)]
        words.insert(int(torch.randint(1, 5, (), generator=generator)), word)
        return " ".join(words)

    question = {"type": "choice", "instructions": "?", "criteria": {"a": None, "b": None, "c": None}}
    # Without a class for texts with neither word, the model could take "b" by default and never read its word.
    classes = (("not", "a"), ("can", "b"), ("the", "c"))
    rows = [{"text": text(word), "label": label} for _ in range(32) for word, label in classes]
    model = tiny_model("decision2", backbone=tiny_model("qwen3", **SMALL).config, head_dim=16)
    refzoo.finetune(model, rows, tmp_path / "out", "full", question=question, epochs=8, lr=3e-3, head_lr=3e-3)
    trained = refzoo.load(tmp_path / "out")
    for word, label in classes[:2]:
        explanation = trained.explain(text(word), question)
        assert explanation.option == label
        assert explanation.tokens[int(explanation.weights.argmax())] == f" {word}"


def test_a_gradients_weight_is_the_slope_towards_the_mean_embedding():
    model = tiny_model("decision2")
    model.module.double()
    with torch.inference_mode():
        explanation = model.explain("It is late", URGENCY, option=1, method="gradient")
    (row,) = model.rows("It is late", {"q": URGENCY}).values()
    place = model.tokenizer.pieces(row.ids).index(" is")

    def log_odds(step):
        def nudge(x):
            return x + step * (x - x.mean(1)) * (torch.arange(x.shape[1]) == place)[:, None]

        with refzoo.patch(model.module, {"model.embed_tokens": nudge}):
            logits = model.explain("It is late", URGENCY, method="gradient").logits
        return float(logits[1] - logits[[0, 2]].logsumexp(0))

    slope = (log_odds(1e-3) - log_odds(-1e-3)) / 2e-3
    assert float(explanation.weights[explanation.tokens.index(" is")]) == pytest.approx(slope, rel=1e-2)


def test_a_continuation_gets_no_space_from_sentencepiece():
    model = refzoo.LanguageModel(model_of("llama").module, model_of("cohere_asr").tokenizer)
    for prompt, rest in (("it is", ","), ("it is th", "e"), ("it is", " the")):
        ids = model.prompt_ids(prompt)
        for given in (prompt, ids):
            assert model.tokenizer.decode(ids + model.score(given, rest).token_ids) == prompt + rest
    with pytest.raises(RefzooError, match="empty"):
        model.score("it", [])


def test_a_patching_metric_gets_what_the_wrapper_answers():
    model = tiny_model("decision2", score_bias={3: (4.0, -3.0, 0.0)}, temperatures={"score": 2.5})
    clean, corrupted = ({"state": state, "questions": {"q": URGENCY}} for state in "ab")
    study = refzoo.patching_effects(model, clean, corrupted, "model.norm", lambda z: z.softmax(0)[0], estimate=True)
    assert study.clean == pytest.approx(model.system_one(**clean).answers["q"]["probabilities"]["0"], abs=1e-5)
    model = tiny_model("embedder", default_dimensions=32)
    study = refzoo.patching_effects(model, "a", "b", "model.norm", lambda vector: vector[0], estimate=True)
    assert study.clean == pytest.approx(float(model.embed(["a"])[0, 0]), abs=1e-5)


def test_what_has_no_row_for_each_token_is_refused_whatever_its_size():
    hybrid, speech = model_of("qwen3_5"), model_of("cohere_asr")
    with pytest.raises(RefzooError, match="matches no module"):
        refzoo.patching_effects(hybrid, [5, 6], [5, 7], "*.state", torch.sum, by="head")
    with pytest.raises(RefzooError, match="matches no module"):
        hybrid.activations([[1, 2]], "*.rule")
    with pytest.raises(RefzooError, match="no row for each token"):  # The clip has as many states as the prompt tokens.
        refzoo.patching_effects(speech, noise(12500), noise(12500, 1), "*.0.encoder_attn.v_proj", torch.sum)
    with refzoo.patch(hybrid.module, {"*.state": lambda x, site: x * site.positions.sum()}):  # noqa: SIM117
        with pytest.raises(RefzooError, match="no row for each token"):
            hybrid.logits([5] * hybrid.config.linear_num_value_heads)


def test_a_model_that_a_patch_calls_has_its_own_sites():
    outer, inner = model_of("qwen3"), model_of("llama")
    seen = []

    def note(x, site=None):
        seen.append(site.positions.tolist())
        return x

    def call_inner(x):
        with refzoo.patch(inner.module, {"model.norm": note}):
            inner.logits([1, 2, 3])
        return x

    with refzoo.patch(outer.module, {"model.norm": call_inner}):
        outer.generate([[5, 6], [7, 8]], 1)
    assert seen == [[[0, 1, 2]]]


def test_drift_ranks_two_quantisations(tiny):
    rows = [{"text": text} for text in TEXTS]
    fine, coarse = (refzoo.drift(tiny("qwen3", "f32"), tiny("qwen3", quant), rows) for quant in ("q8_0", "q4_0"))
    assert 0 < fine.kl < coarse.kl
    assert coarse.top1_agreement == 1 - coarse.changed_answers / coarse.answers < 1
    perplexities = [refzoo.evaluate(tiny("qwen3", quant), rows).perplexity for quant in ("f32", "q4_0")]
    assert coarse.perplexity_ratio == pytest.approx(perplexities[1] / perplexities[0], rel=1e-4)
    first, second = (
        torch.cat([refzoo.load(tiny("qwen3", quant)).logits(text)[:-1] for text in TEXTS]).log_softmax(-1)
        for quant in ("f32", "q4_0")
    )
    assert coarse.kl == pytest.approx(float((first.exp() * (first - second)).sum(-1).mean()), rel=1e-3)


def test_the_views_of_decay_routing_and_a_decisions_attention():
    hybrid, sparse, decider = model_of("qwen3_5"), model_of("qwen3_moe"), model_of("decision2")
    (found,) = hybrid.activations(PROMPTS[:1], "model.layers.2.linear_attn.decay")
    shown = plots.decay(hybrid, PROMPTS[0], layer=2).images[0].get_array()
    close(torch.tensor(shown.data), found["model.layers.2.linear_attn.decay"].exp().T)
    load = plots.expert_load(sparse, PROMPTS).images[0].get_array()
    assert load.sum(1).tolist() == pytest.approx([sparse.config.num_experts_per_tok] * 2)
    ax = plots.attention(decider, REQUESTS[1])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["false", "true", "(query)"]
    assert ax.images[0].get_array().sum(1).tolist() == pytest.approx([1, 1, 1], abs=1e-5)
