"""The context that a load chooses, and with it LongRoPE's factors."""

import pytest

import refzoo
from helpers import REQUEST, nmse
from refzoo.ops import LongRope, RopeConfig
from refzoo.tiny_models import tiny_model

FACTORS = {"short": tuple(1 + index / 64 for index in range(32)), "long": tuple(1 + index / 2 for index in range(32))}
PROMPT = list(range(40))


@pytest.fixture(scope="module", params=["folder", "file.gguf"])
def longrope(request, tmp_path_factory):
    rope = RopeConfig(longrope=LongRope(*FACTORS.values(), original_context=32, magnitude=1.25))
    return tiny_model("llama", rope=rope).save(tmp_path_factory.mktemp("longrope") / request.param)


@pytest.mark.parametrize(("context", "factors"), [(None, "short"), (32, "short"), (33, "long"), (8192, "long")])
def test_the_context_fixes_the_factors_for_every_length(longrope, context, factors):
    rope = RopeConfig(longrope=LongRope(FACTORS[factors], FACTORS[factors], 8192, magnitude=1.25))
    expected = tiny_model("llama", rope=rope).logits(PROMPT[:20])
    assert nmse(refzoo.load(longrope, context=context).logits(PROMPT[:20]), expected) < 1e-10


def test_the_default_is_the_original_length(longrope):
    model = refzoo.load(longrope)
    with pytest.raises(refzoo.RefzooError, match=r"40 tokens.*context of 32.*\(--context\) of up to 8,192"):
        model.generate(PROMPT)
    model.tokenizer.end_ids = ()
    result = model.generate(PROMPT[:30], 10)
    assert (len(result.token_ids), result.stop_reason) == (2, "context")


def test_cached_fused_and_batched_agree_across_the_original_length(longrope):
    model = refzoo.load(longrope, context=64, fused=True)
    model.tokenizer.end_ids = ()
    prompts = [PROMPT[:28], PROMPT]
    for prompt, result in zip(prompts, model.generate(prompts, 8), strict=True):
        uncached = model.logits(prompt + result.token_ids[:-1])[-8:]
        assert uncached.argmax(-1).tolist() == result.token_ids


def test_any_model_that_reads_text_takes_a_context(tiny, cli):
    assert "context of 3" in cli("generate", tiny("qwen3"), "It is what you have", "--context", 3).err
    answers = refzoo.load(tiny("decision2"), context=20).system_one(**REQUEST)["answers"]
    assert {answer["error"] for answer in answers.values()} == {"max_length_exceeded"}
    refusals = [
        ("qwen3", 8193, "past"),
        ("qwen3", 0, "1 or more"),
        ("cohere_asr", 9, "context is for models that read text; leave it"),
    ]
    for name, context, pattern in refusals:
        with pytest.raises(refzoo.RefzooError, match=pattern):
            refzoo.load(tiny(name), context=context)
