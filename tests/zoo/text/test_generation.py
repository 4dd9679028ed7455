"""The cache, the loop, and the language model's wrapper."""

import json
from collections import Counter
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import refzoo
from helpers import DEVICES, close
from refzoo import CachedStep, RefzooError, Sampling, generate_tokens
from refzoo.batching import pad_right
from refzoo.text.text_stream import TextStream
from refzoo.tiny_models import tiny_model

prompts = st.lists(st.lists(st.integers(0, 400), min_size=1, max_size=40), min_size=1, max_size=5)


@pytest.fixture(scope="module", params=DEVICES)
def model(request, tiny):
    return refzoo.load(tiny("qwen3"), request.param)


@given(rows=prompts, piece=st.integers(1, 50))
@torch.no_grad()
def test_batched_cached_and_in_pieces_equals_one_uncached_pass(model, rows, piece):
    step = CachedStep(model.module, [len(row) for row in rows], piece)
    logits = [step(pad_right(rows, device=model.device))]
    logits += [step(torch.full((len(rows), 1), token, device=model.device)) for token in (5, 6)]
    for index, row in enumerate(rows):
        close(torch.stack(logits)[:, index], model.logits([*row, 5, 6])[-3:])


@given(rows=prompts.filter(lambda rows: len(set(map(tuple, rows))) == len(rows)), seed=st.none() | st.integers(0, 9))
def test_a_batch_gives_what_its_prompts_give_alone(model, rows, seed):
    options = {} if seed is None else {"temperature": 0.8, "top_p": 0.9, "seed": seed}
    assert model.generate(rows, 6, batch_size=3, **options) == [model.generate(row, 6, **options) for row in rows]


def test_the_cache_grows_and_greedy_equals_an_uncached_loop(tiny):
    model = refzoo.load(tiny("llama"))
    model.tokenizer.end_ids = ()
    result = model.generate("It is", 280)
    logits = model.logits(result.prompt_ids + result.token_ids)[len(result.prompt_ids) - 1 : -1]
    assert (result.token_ids, result.stop_reason) == (logits.argmax(-1).tolist(), "max_new_tokens")


def test_left_padding_with_positions_and_a_mask(model):
    ids, real = (
        torch.tensor([[0, 0, 7, 8, 9]], device=model.device),
        torch.tensor([[0, 0, 1, 1, 1]], device=model.device),
    )
    close(model.module(ids, (real.cumsum(1) - 1).clamp(min=0), real)[0, 2:], model.logits([7, 8, 9]))


def test_each_row_stops_on_its_own():
    rows = generate_tokens(lambda ids: torch.eye(20)[ids[:, -1] + 1], torch.tensor([[1], [3], [9]]), 4, end_ids=[4, 5])
    assert [(row.token_ids, row.stop_reason) for row in rows] == [
        ([2, 3, 4], "end_token"),
        ([4], "end_token"),
        ([10, 11, 12, 13], "max_new_tokens"),
    ]


def test_the_context_is_never_passed():
    model = tiny_model("llama", max_position_embeddings=12)
    assert [(len(g.token_ids), g.stop_reason) for g in model.generate([[1] * 9, [1]], 5)] == [
        (3, "context"),
        (5, "max_new_tokens"),
    ]
    with pytest.raises(RefzooError, match=r"13 tokens.*context"):
        model.generate([1] * 13)


def test_a_long_prompt_gets_logits_for_one_row(model):
    with refzoo.capture(model.module, "lm_head", "model.norm") as seen:
        model.generate([7] * 1300, 1)
    assert sum(logits.shape[1] for logits in seen["lm_head"]) == 1
    assert [states.shape[1] for states in seen["model.norm"]] == [512, 512, 276]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.5, 0.3, 0.15, 0.05]),
        (Sampling(0.5), [p**2 / 0.365 for p in (0.5, 0.3, 0.15, 0.05)]),
        (Sampling(top_k=2), [0.625, 0.375, 0, 0]),
        (Sampling(top_p=0.81), [p / 0.95 for p in (0.5, 0.3, 0.15, 0)]),
    ],
)
def test_sampling_follows_its_distribution(sampling, expected):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    close(sampling.probabilities(logits)[0].float(), torch.tensor(expected))
    torch.manual_seed(0)
    counts = Counter(generate_tokens(lambda ids: logits, torch.zeros(1, 1), 3000, sampling=sampling)[0].token_ids)
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("architecture", ["qwen3", "cohere_asr"])
@given(text=st.text("a bé東🙂\n", max_size=30))
def test_streamed_text_never_splits_a_character(tiny, architecture, text):
    tokenizer = refzoo.load_tokenizer(tiny(architecture))
    stream, pieces = TextStream(tokenizer), []
    for token in tokenizer.encode(text):
        stream.push(token)
        pieces.append(stream.take())
    assert "".join(pieces) == tokenizer.decode(tokenizer.encode(text))


@given(prompt=st.lists(st.integers(0, 400), min_size=1, max_size=5))
def test_a_stream_adds_up_to_the_generation(model, prompt):
    stream, result = model.stream(prompt, 12, temperature=3, seed=1), model.generate(prompt, 12, temperature=3, seed=1)
    assert "".join(stream) == result.text == model.tokenizer.decode(result.token_ids, skip_special_tokens=True)
    assert stream.generation == result


def test_stop_strings_span_tokens_and_are_never_streamed(smol):
    stream = smol.stream("What is the capital of France?", chat=True, stop=["nce i", "Paris"])
    assert ("".join(stream), stream.generation.stop_reason) == ("The capital of Fra", "stop_string")


def test_a_system_prompt(model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{{ 1 + 1 }}"}]
    result = model.chat("{{ 1 + 1 }}", 2, system="Be brief.")
    assert result == model.chat(messages, 2)
    assert "{{ 1 + 1 }}" in model.tokenizer.decode(result.prompt_ids)


def test_thinking_can_be_turned_off(tiny):
    model = refzoo.load(tiny("qwen3"))
    model.tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}"
    assert model.tokenizer.decode(model.chat("Hi", 1, enable_thinking=False).prompt_ids).endswith("</think>")


def test_an_overflow_names_its_module(tiny):
    model = refzoo.load(tiny("qwen3"), dtype=torch.float16)
    model.module.model.layers[1].mlp.up_proj.weight.data.fill_(6e4)
    for call in (model.generate, model.logits):
        with pytest.raises(RefzooError, match=r"first in model\.layers\.1\.mlp\.up_proj.*bfloat16"):
            call("It is")


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("", {}),
        ([999], {}),
        (None, {}),
        ("\ud800", {}),
        ("a", {"top_p": 0}),
        ("a", {"max_new_tokens": -1}),
        ("a", {"stop": ""}),
        ("a", {"beams": 2}),
    ],
)
def test_bad_arguments(model, prompt, options):
    with pytest.raises(RefzooError):
        model.generate(prompt, **options)


def test_the_command(cli, tiny):
    expected = refzoo.load(tiny("qwen3")).chat("Hi", 5)
    command = ("generate", tiny("qwen3"), "Hi", "--chat", "--max-new-tokens", 5)
    assert cli(*command).out == expected.text + "\n"
    unasked = {"logprobs": None, "top_logprobs": None}
    assert json.loads(cli(*command, "--json").out) | unasked == vars(expected)
    wrong = cli("generate", tiny("decision2"), "Hi")
    assert (wrong.status, wrong.out) == (2, "")
    assert "refzoo decide" in wrong.err


def test_a_final_message_can_be_continued(model):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}]
    assert model.tokenizer.decode(model.chat(messages, 1, continue_final_message=True).prompt_ids).endswith(
        "assistant\nIt is"
    )


def test_tokens_that_share_a_character_show_it(model):
    assert model.tokenizer.pieces(model.tokenizer.encode("é the")) == ["é 1/2", "é 2/2", " the"]


def test_a_part_of_a_character_shows_its_bytes(model):
    parts = model.tokenizer.encode("🦀")
    with refzoo.patch(model.module, {"lm_head": torch.eye(512, device=model.device)[parts].sum(0)}):
        (best,) = model.generate("Crab", 1, top_logprobs=4).top_logprobs
    assert {chance["token"] for chance in best} == {r"\xf0", r"\x9f", r"\xa6", r"\x80"}
    assert model.score("Crab", parts[:2]).tokens == [r"\xf0", r"\x9f"]


@pytest.mark.parametrize("option", ["temprature", "max_tokens", "enable_thinking"])
def test_a_chat_refuses_an_option_that_nothing_reads(model, cli, tiny, option):
    for call in (model.chat, model.chat_ids, partial(model.stream, chat=True)):
        with pytest.raises(RefzooError, match=f"unknown option {option}"):
            call("Hi", **{option: 1})
    run = cli("generate", tiny("qwen3"), "Hi", "--option", f"{option}=1")
    assert (run.status, run.out) == (2, "")


def test_seeded_draws_differ_by_prompt_repeat_and_seed(model):
    def draws(prompts, seed, **options):
        return model.generate(prompts, 3, temperature=1e9, seed=seed, **options)

    found = draws([[7], [8], [7], [9, 9]], 0, batch_size=2) + draws([[7], [8], [7], [9, 9]], 1)
    assert len({tuple(one.token_ids) for one in found}) == 8
    assert draws([7], 0, samples=2) == [found[0], found[2]]
    assert draws([9, 9], 0) == found[3]
    padded = pad_right([[9, 9], [7], [7]], device=model.device)
    rows = generate_tokens(CachedStep(model.module, [2, 1, 1]), padded, 3, sampling=Sampling(1e9, seed=0))
    assert [row.token_ids for row in rows] == [found[index].token_ids for index in (3, 0, 2)]
