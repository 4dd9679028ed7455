"""Small sets to train on."""

import json

from helpers import noise
from media import write_audio

TEAM = {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "returns": None, "tech": None}}
ANGRY = {"type": "noul", "instructions": "Angry?"}
URGENT = {"type": "score", "instructions": "Urgent?", "criteria": ["No", "Soon", "Now"]}
DECISIONS = [
    {
        "state": "I was charged twice!!",
        "questions": {"team": TEAM | {"label": "billing"}, "angry": ANGRY | {"label": True}},
    },
    {"state": "The box is broken", "questions": {"team": TEAM | {"label": "returns"}, "urgent": URGENT | {"label": 1}}},
    {
        "state": "No login, 503",
        "questions": {"team": TEAM | {"label": {"tech": 0.9, "billing": 0.1}}, "urgent": URGENT | {"label": 2}},
    },
    {"state": "thank you all", "questions": {"angry": ANGRY | {"label": False}, "urgent": URGENT | {"label": 0}}},
]
CHATS = [
    {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}
    for asked, answer in (("Sky?", "Blue."), ("What is grass like?", "It is green and soft."), ("2+2", "4"))
]


def speech_rows(folder):
    texts = ("One two three.", "What is it for?")
    return [
        {
            "audio": write_audio(folder / f"{seed}.wav", noise(6_900 + 3_200 * seed, 5 * seed)).name,
            "text": text,
            "language": "en",
        }
        for seed, text in enumerate(texts)
    ]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
