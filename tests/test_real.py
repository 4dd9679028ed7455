"""The real checkpoints. The decision answers are their publisher's, recorded on a GPU in BF16."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import refzoo
from helpers import JFK, nmse

pytestmark = pytest.mark.real


def question(kind, instructions, criteria=None):
    return {"type": kind, "instructions": instructions, "criteria": criteria}


TEAMS = {
    "returns": "Refunds, replacements and damaged deliveries",
    "billing": "Payments, invoices and charges",
    "technical": "Product setup and faults",
}
QUEUES = {
    "hardware": "Defective or broken devices",
    "shipping": "Late or lost deliveries",
    "account": "Login and account access",
}
TICKET = {"channel": "email", "plan": "enterprise", "message": "Our dashboard has been unavailable for two hours."}
RECORDED = [
    (
        "The order arrived damaged yesterday. The customer has a receipt and asks for a replacement today.",
        286,
        [
            (question("choice", "Which team should handle this request?", TEAMS), [0.9623, 0.0132, 0.0245]),
            (question("noul", "Does the customer have a receipt?"), [0.9169]),
            (question("score", "How urgent is this request?", ["Routine", "Soon", "Today"]), [0.1619, 0.1943, 0.6438]),
        ],
    ),
    (
        {"ticket": TICKET, "history": ["Outage reported at 09:10", "No workaround yet"]},
        261,
        [
            (
                question(
                    "score", "Rate the incident severity.", ["Minor", "Moderate", "Major", "Critical", "Full outage"]
                ),
                [0.1983, 0.2393, 0.1592, 0.1159, 0.2873],
            ),
            (
                question(
                    "noul",
                    "Should this be escalated to the on-call engineer?",
                    {"false": "No escalation is needed", "true": "Escalate now"},
                ),
                [0.4579],
            ),
        ],
    ),
    (
        "客户说：昨天收到的耳机左边没有声音，想换一个新的。",
        102,
        [(question("choice", "Which queue fits this message?", QUEUES), [0.9677, 0.0298, 0.0025])],
    ),
    (
        "Please cancel my subscription at the end of this month.",
        88,
        [
            (
                question("choice", "What does the user want?", dict.fromkeys(("cancel", "upgrade", "pause"))),
                [0.7154, 0.0827, 0.2020],
            )
        ],
    ),
]


def test_qwen3():
    source, messages = "Qwen/Qwen3-0.6B", [{"role": "user", "content": "What is the capital of France?"}]
    ours, theirs = refzoo.load(source), AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(source).apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )["input_ids"]
    result = ours.chat(messages, 24, enable_thinking=False)
    assert result.prompt_ids + result.token_ids == theirs.generate(ids, do_sample=False, max_new_tokens=24)[0].tolist()
    assert nmse(ours.logits(ids[0]), theirs(ids).logits[0].detach()) < 1e-10


# The second bound adds the drift that the publisher reports for that file.
@pytest.mark.parametrize(
    ("source", "bound"), [("vllm-sr/Decision-2.0-Kai-0.6B", 0.01), ("vllm-sr/Decision-2.0-Kai-0.6B-GGUF:Q8_0", 0.019)]
)
def test_kai(source, bound):
    model = refzoo.load(source)
    for state, tokens, asked in RECORDED:
        response = model.system_one(state, {str(index): given for index, (given, _) in enumerate(asked)})
        assert response["usage"]["input_tokens"] == tokens
        for answer, (_, expected) in zip(response["answers"].values(), asked, strict=True):
            found = [answer["noul"]] if "noul" in answer else list(answer["probabilities"].values())
            assert found == pytest.approx(expected, abs=bound)


@pytest.mark.parametrize(
    "source", ["CohereLabs/cohere-transcribe-03-2026", "handy-computer/cohere-transcribe-03-2026-gguf:Q8_0"]
)
def test_cohere_transcribe(source):
    assert refzoo.load(source, packed=True).transcribe(JFK).text == (
        "And so, my fellow Americans, ask not what your country can do for you, ask what you can do for your country."
    )
