"""Each model against transformers on the same weights: layer by layer, with gradients."""

import math

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, CohereAsrForConditionalGeneration

import refzoo
from helpers import DEVICES, REQUEST, SMOL, close, nmse, noise, outputs
from refzoo.models import ConformerConfig, DecisionHead
from refzoo.speech.transcribing import pad_clips
from refzoo.tiny_models import randomise, tiny_model

SMALL = {
    "vocab_size": 512,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "max_position_embeddings": 256,
}
SHAPES = [
    {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16},
    {
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "head_dim": 24,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 8, "rms_norm_eps": 1e-3},
]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 2.0,
        "high_freq_factor": 5.0,
        "original_max_position_embeddings": 64,
    },
    YARN,
    YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.3},
    YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
]


def same_layers(ours, theirs, run_ours, run_theirs, patterns, valid=lambda path, x: x):
    with refzoo.capture(ours, patterns) as seen, refzoo.capture(theirs, list(seen)) as expected:
        results = run_ours(), run_theirs()
    for path, (output,) in seen.items():
        reference = expected[path][0][0] if isinstance(expected[path][0], tuple) else expected[path][0]
        close(valid(path, output), valid(path, reference), 3e-5)
    return results


def same_gradients(ours, theirs, losses):
    for loss in losses:
        loss.backward()
    expected = dict(theirs.named_parameters())
    for name, parameter in ours.named_parameters():
        close(parameter.grad, expected[name].grad, 1e-5 * max(1.0, float(parameter.grad.abs().max())))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["Qwen3", "Llama"])
@pytest.mark.parametrize(("shape", "rope"), list(zip(SHAPES * 2, ROPES, strict=True)))
def test_language_models(device, kind, shape, rope, tiny, tmp_path):
    config = getattr(transformers, f"{kind}Config")(**SMALL, **shape, rope_parameters=rope | {"rope_theta": 700.0})
    theirs = AutoModelForCausalLM.from_config(config)
    randomise(torch.nn.ParameterDict({name.replace(".", "_"): p for name, p in theirs.named_parameters()}), 1)
    theirs.save_pretrained(tmp_path / "theirs")
    model = refzoo.load(tmp_path / "theirs", device, tokenizer=tiny("qwen3"))
    ids = torch.randint(512, (2, 90), generator=torch.Generator().manual_seed(0)).to(device)
    ours, theirs = model.module.train(), theirs.to(device)
    patterns = ["model.layers.*", "*_proj", "*norm", "*.mlp", "*.self_attn", "lm_head"]
    logits = same_layers(ours, theirs, lambda: ours(ids), lambda: theirs(ids).logits, patterns)
    same_gradients(ours, theirs, [x.log_softmax(-1)[:, :, 7].mean() for x in logits])
    theirs.load_state_dict(ours.state_dict(), strict=True)

    again, report = AutoModelForCausalLM.from_pretrained(model.save(tmp_path / "ours"), output_loading_info=True)
    assert not any(report.values())
    close(again(ids.cpu()).logits, logits[0], 3e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("heads", "kernel", "activation"), [(3, 9, "relu"), (2, 5, "silu")])
def test_cohere(device, heads, kernel, activation, tmp_path):
    sizes = {"hidden_size": 48, "intermediate_size": 112, "num_hidden_layers": 2, "subsampling_conv_channels": 8}
    encoder = ConformerConfig(**sizes, num_attention_heads=heads, conv_kernel_size=kernel)
    model = tiny_model("cohere_asr", encoder=encoder, hidden_act=activation, tie_word_embeddings=False)
    theirs, report = CohereAsrForConditionalGeneration.from_pretrained(
        model.save(tmp_path / "ours"), output_loading_info=True
    )
    assert not any(report.values())
    theirs.save_pretrained(tmp_path / "theirs")
    ours, theirs = refzoo.load(tmp_path / "theirs", device, tokenizer=model.tokenizer).module.train(), theirs.to(device)

    clips = [noise(12_800, 1), noise(7_003, 2)]
    inputs = transformers.AutoProcessor.from_pretrained(tmp_path / "ours")(
        clips, language="en", sampling_rate=16000, return_tensors="pt"
    )
    assert inputs["decoder_input_ids"].tolist() == [model.prompt_ids()] * 2
    features, frames, ids = (
        inputs[key].to(device) for key in ("input_features", "attention_mask", "decoder_input_ids")
    )
    close(ours.front_end(*pad_clips(clips, device)), features, 1e-4)
    logits = same_layers(
        ours,
        theirs,
        lambda: ours(ids, ours.encode_features(features, frames.sum(1))),
        lambda: theirs(input_features=features, attention_mask=frames, decoder_input_ids=ids).logits,
        ["*.subsampling", "model.*.layers.*", "*.self_attn", "*.conv", "*.encoder_attn", "*.mlp", "proj_out"],
        lambda path, x: torch.cat((x[0, :10], x[1, :6])) if ".encoder." in path else x,
    )
    same_gradients(ours, theirs, [x.log_softmax(-1)[:, :, 7].mean() for x in logits])


def test_a_decision_packages_backbone(tiny):
    model = refzoo.load(tiny("decision2"))
    theirs, report = AutoModel.from_pretrained(tiny("decision2") / "backbone", output_loading_info=True)
    assert not any(report.values())
    ids = torch.tensor([model.rows(**REQUEST)["team"].ids])
    ours = model.module.model
    states = same_layers(ours, theirs, lambda: ours(ids), lambda: theirs(ids).last_hidden_state, ["layers.*", "norm"])
    same_gradients(ours, theirs, [x[:, :, 7].mean() for x in states])


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_the_decision_head_equals_a_plain_loop(device):
    head = randomise(DecisionHead(10, 6), 0)
    candidates, query = (
        torch.randn(3, 10, generator=torch.Generator().manual_seed(0)) / 50,
        torch.linspace(-1, 2, 10) ** 2,
    )

    def normed(x, norm):
        return (x - x.mean()) / math.sqrt(((x - x.mean()) ** 2).mean() + 1e-5) * norm.weight + norm.bias

    expected, q = [], normed(query, head.query_norm)
    for c in (normed(candidate, head.candidate_norm) for candidate in candidates):
        total = 0.0
        for i in range(6):
            inner = float(head.candidate_mlp.weight[i] @ c + head.candidate_mlp.bias[i] + head.query_mlp.weight[i] @ q)
            total += (head.key.weight[i] @ c) * (head.query.weight[i] @ q) / math.sqrt(6)
            total += head.scalar.weight[0, i] * inner * (1 + math.erf(inner / math.sqrt(2))) / 2
        expected.append(total)
    close(head.to(device)(candidates[None].to(device), query[None].to(device))[0], torch.stack(expected), 2e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["qwen3", "llama", "decision2", "cohere_asr"])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-10), (torch.float16, 1e-4), (torch.bfloat16, 5e-3)])
def test_each_model_runs_in_each_dtype(device, architecture, dtype, bound, tiny):
    model = refzoo.load(tiny(architecture), device, dtype)
    assert nmse(outputs(model), outputs(refzoo.load(tiny(architecture)))) < bound
    if model.task == "text":
        assert model.generate("It is", 3).token_ids
    if model.task == "speech":
        with pytest.warns(UserWarning, match="token limit"):
            assert len(model.transcribe(noise(4000), max_new_tokens=3).token_ids) == 3


def test_smollm2_gives_transformers_tokens():
    ours = refzoo.load(SMOL)
    theirs, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(SMOL),
    )
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    results = [
        *ours.generate(["Once upon a time", "def fibonacci(n):\n", "Über Café 東京:"], 16),
        ours.chat(messages, 16),
    ]
    assert results[0].prompt_ids == tokenizer("Once upon a time").input_ids
    assert results[-1].prompt_ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (results[-1].text, results[-1].stop_reason) == ("The capital of France is Paris.", "end_token")
    for result in results:
        ids = torch.tensor([result.prompt_ids])
        assert result.token_ids == theirs.generate(ids, do_sample=False, max_new_tokens=16)[0, ids.shape[1] :].tolist()
        assert nmse(ours.logits(result.prompt_ids), theirs(ids).logits[0].detach()) < 1e-10
