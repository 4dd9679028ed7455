"""The real checkpoints. The recorded answers are their publishers', unless a comment says otherwise."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import refzoo
from helpers import JFK, close, nmse
from refzoo.loaders.memory import free_memory, human_size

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
# Kai's answers, recorded on a GPU in BF16.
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
STATE = "Write a Python function that merges two sorted lists and explain its running time."
DOMAINS = {"code": "Programming", "math": "Mathematics", "other": "Anything else"}
QUESTIONS = {
    "domain": question("choice", "Which domain does this request belong to?", DOMAINS),
    "reasoning": question("noul", "Does answering this request need multi-step reasoning?"),
    "difficulty": question("score", "How difficult is this request?", ["Trivial", "Moderate", "Hard"]),
}
# Each model's revision, and its probabilities for those questions in float32 on a CPU. They are from
# registry/golden_answers.json of the publisher's vllm_sr_runtime.
ANSWERS = {
    "Kai-0.6B": (
        "881bee413681d80ebeac86afcda8b4138dae516e",
        [[0.906878, 0.029287, 0.063835], [0.499957], [0.357689, 0.345561, 0.296750]],
    ),
    "Eos-0.8B": (
        "ad0aa724c924f7c4194be94b1b8441caf2d61c01",
        [[0.950753, 0.004675, 0.044572], [0.618058], [0.322202, 0.507171, 0.170627]],
    ),
    "Sol-2B": (
        "4b75b52114583b4519001492e8dfb0926c89cfe1",
        [[0.958566, 0.016277, 0.025157], [0.456817], [0.416779, 0.537742, 0.045479]],
    ),
    "Nox-4B": (
        "ce1bdc9d91333aae2bf496ec48c66e1a913eb0a0",
        [[0.943034, 0.028072, 0.028894], [0.565249], [0.455035, 0.448818, 0.096146]],
    ),
    "Lux-9B": (
        "214ffa4322bc1bce3215c1bd5de6168402c76969",
        [[0.976499, 0.011070, 0.012430], [0.482190], [0.372911, 0.576216, 0.050873]],
    ),
    "Vega-27B": (
        "9b067a95560284dac8c98ef4130fd5a2c5a92ff9",
        [[0.880263, 0.058359, 0.061378], [0.685599], [0.272743, 0.590121, 0.137136]],
    ),
}


def probabilities(answer):
    return [answer["noul"]] if "noul" in answer else list(answer["probabilities"].values())


def load_in_float32(source, revision=None, **options):
    """Packed weights give the same numbers in less memory. The test is skipped if those do not fit either."""
    summary = refzoo.inspect(source, revision=revision)
    assert summary.refusal is None
    room = 0.8 * free_memory(torch.device("cpu"))  # The rest is for loading and running.
    if summary.memory["packed"] > room:
        pytest.skip(f"{source} needs {human_size(summary.memory['packed'])}, and there is room for {human_size(room)}")
    return refzoo.load(source, packed=summary.memory["float32"] > room, revision=revision, **options)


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
            assert probabilities(answer) == pytest.approx(expected, abs=bound)


@pytest.mark.parametrize("name", ANSWERS)
def test_each_decision_model_at_its_revision(name):
    revision, recorded = ANSWERS[name]
    response = load_in_float32(f"vllm-sr/Decision-2.0-{name}", revision).system_one(STATE, QUESTIONS)
    for key, expected in zip(QUESTIONS, recorded, strict=True):
        assert probabilities(response.answers[key]) == pytest.approx(expected, abs=1e-3)
    if not name.startswith("Kai"):  # The lengths are known for Qwen3.5's vocabulary only.
        assert response.usage["input_tokens"] == 107 + 90 + 105


def test_qwen3_5():
    """The values are those of transformers' own test of this checkpoint, which runs it in BF16."""
    model = refzoo.load("Qwen/Qwen3.5-0.8B", dtype=torch.bfloat16)
    continued = model.generate("My favourite condiment is ", 20)
    assert continued.text == "100% real.\nThe 100% real is the only one that is"
    likeliest = model.logits([1, 306, 4658, 278, 6593, 310, 2834, 338]).argmax(-1)
    assert likeliest.tolist() == [198, 74, 9230, 198, 1, 264, 1, 198]


@pytest.mark.parametrize(
    "source", ["CohereLabs/cohere-transcribe-03-2026", "handy-computer/cohere-transcribe-03-2026-gguf:Q8_0"]
)
def test_cohere_transcribe(source):
    assert refzoo.load(source, packed=True).transcribe(JFK).text == (
        "And so, my fellow Americans, ask not what your country can do for you, ask what you can do for your country."
    )


QUERIES = ["What is the capital of China?", "Explain gravity"]
DOCUMENTS = [
    "The capital of China is Beijing.",
    "Gravity is a force that attracts two bodies towards each other. It gives weight to physical objects and is "
    "responsible for the movement of planets around the sun.",
]
# The model cards' cosines, query by document.
COSINES = {
    "0.6B": [[0.764557, 0.141425], [0.135497, 0.599955]],
    "4B": [[0.753426, 0.114689], [0.031985, 0.625831]],
    "8B": [[0.749302, 0.075065], [0.087960, 0.631840]],
}
# The logit of yes less that of no, as sentence-transformers' own tests have it, and the length of the row.
PLANETS = {
    "Venus is often called Earth's twin because of its similar size and proximity.": (-3.109298, 95),
    "Mars, known for its reddish appearance, is often referred to as the Red Planet.": (7.120390, 98),
    "Jupiter, the largest planet in our solar system, has a prominent red spot.": (-0.378755, 96),
    "Saturn, famous for its rings, is sometimes mistaken for the Red Planet.": (3.541637, 95),
}


@pytest.mark.parametrize("size", COSINES)
def test_qwen3_embedding(size):
    model = load_in_float32(f"Qwen/Qwen3-Embedding-{size}")
    assert [len(model.input_ids(query, "query")) for query in QUERIES] == [27, 23]
    assert [len(model.input_ids(document)) for document in DOCUMENTS] == [8, 31]
    close(model.embed(QUERIES, "query") @ model.embed(DOCUMENTS).T, torch.tensor(COSINES[size]), 1e-3)


def margins(model, query, documents):
    yes, no = model.answer_logits(query, documents).T
    return yes - no


@pytest.mark.parametrize("source", ["Qwen/Qwen3-Reranker-0.6B", "tomaarsen/Qwen3-Reranker-0.6B-seq-cls"])
def test_qwen3_reranker(source):
    model = refzoo.load(source, task="rerank")
    query = "Which planet is known as the Red Planet?"
    expected, lengths = zip(*PLANETS.values(), strict=True)
    assert tuple(len(model.input_ids(query, document)) for document in PLANETS) == lengths
    close(margins(model, query, list(PLANETS)), torch.tensor(expected), 1e-4)
    assert len(model.input_ids(QUERIES[0], DOCUMENTS[0])) == 85
    close(margins(model, QUERIES[0], DOCUMENTS), torch.tensor([7.625, -11.375]), 1)  # The card's are in BF16.
