"""The distribution of KL in `drift`, and the normaliser behind a word error rate."""

import math
import socket
import statistics
import sys

import numpy as np
import pytest
import torch

import refzoo
from helpers import noise
from refzoo.evaluation.error_rates import edits_of, error_rates, normaliser_for
from refzoo.evaluation.figures import Figures
from refzoo.evaluation.metrics import figures_of, kl_figures
from refzoo.tasks.speech_task import Transcribed
from refzoo.tiny_models import tiny_model


def test_an_interval_of_no_width_is_not_printed():
    printed = str(Figures(accuracy=1.0, macro_f1=1.0, intervals={"accuracy": [0.34, 1.0], "macro_f1": [1.0, 1.0]}))
    assert printed.count("95%") == printed.count("95%: 0.34 to 1") == 1


def test_kl_figures_by_hand():
    found = kl_figures(np.array([31.0, *range(1, 12)]))
    # The sum is 97 and that of the squares 1467. The 99th percentile is at index 0.99 · 11, between 11 and 31.
    error = math.sqrt((1467 / 12 - (97 / 12) ** 2) / 11)
    assert [found["kl"], found["kl_median"], found["kl_p99"]] == pytest.approx([97 / 12, 6.5, 11 + 0.89 * 20])
    assert found["intervals"]["kl"] == pytest.approx([97 / 12 - 1.959964 * error, 97 / 12 + 1.959964 * error])


def test_ten_answers_have_no_interval_and_rounding_gives_no_negative_kl():
    assert kl_figures(np.full(10, -1e-9)) == {"kl": 0, "kl_median": 0, "kl_p99": 0, "intervals": {}}
    assert kl_figures(np.array([1.0] + [0.0] * 10))["intervals"]["kl"][0] == 0


def test_drift_pools_the_tokens_of_all_rows():
    models = tiny_model("llama", 0), tiny_model("llama", 1)
    rows = [{"text": "One short text."}, {"text": "Another, " * 20}]
    kls = []
    for example in refzoo.training_task(models[0]).read(rows, "run"):
        with torch.no_grad():
            p, q = (model.module(torch.tensor([example.ids]))[0, :-1].double().log_softmax(-1) for model in models)
        kls += (p.exp() * (p - q)).sum(-1).tolist()
    found = refzoo.drift(*models, rows)
    mean = statistics.mean(kls)
    half = 1.959964 * statistics.stdev(kls) / math.sqrt(len(kls))
    p99 = statistics.quantiles(kls, n=100, method="inclusive")[-1]
    expected = [len(kls), mean, statistics.median(kls), p99, mean - half, mean + half]
    figures = [found.answers, found.kl, found.kl_median, found.kl_p99, *found.intervals["kl"]]
    assert figures == pytest.approx(expected, rel=1e-5)
    assert "95%" in str(found)


@pytest.mark.parametrize(
    ("reference", "heard"),
    [
        ("twelve lamps", "12 lamps."),
        ("Mr. Gray's colour, um, isn’t it?", "mister gray's color is not it"),
        ("It costs $20", "it costs twenty dollars"),
    ],
)
def test_english_has_whispers_normaliser_without_a_network(reference, heard, monkeypatch):
    normaliser_for.cache_clear()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the normaliser uses the network"))
    english, other = (error_rates([edits_of(reference, heard, language)]) for language in ("en", "de"))
    assert (english["wer"], english["cer"]) == (0, 0)
    assert english["exact_wer"] == other["exact_wer"] > 0
    assert other["wer"] > 0


def test_each_clip_has_its_languages_normaliser():
    clips = [
        Transcribed("", "twelve lamps", "12 lamps", 0, "en"),
        Transcribed("", "twelve lamps", "13 lamps", 0, "en"),
        Transcribed("", "um zwölf", "zwölf", 0, "de"),  # Whisper's would drop "um".
    ]
    found = figures_of(clips)
    assert [clip["wer"] for clip in found["predictions"]] == [0, 0.5, 0.5]
    assert found["normaliser"] == "case_and_punctuation, whisper_english"


@pytest.mark.filterwarnings("ignore:.*its text is kept", "ignore:.*hit the token limit")
def test_only_english_needs_the_package(monkeypatch):
    model = tiny_model("cohere_asr", max_position_embeddings=32)
    rows = [{"audio": noise(4_000, 0), "text": "one"}]
    assert refzoo.evaluate(model, rows, language="en-US").normaliser == "whisper_english"
    monkeypatch.setitem(sys.modules, "whisper_normalizer", None)
    assert refzoo.evaluate(model, rows, language="de").normaliser == "case_and_punctuation"
    with pytest.raises(refzoo.RefzooError, match="in English needs the extra 'train'"):
        refzoo.evaluate(model, rows, language="en")
