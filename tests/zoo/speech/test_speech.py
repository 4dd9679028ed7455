"""Audio in, chunks and batches, and transcripts out."""

import json

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import CohereAsrFeatureExtractor

import refzoo
from helpers import DEVICES, JFK, close, nmse, noise
from media import write_audio
from refzoo import RefzooError, read_audio
from refzoo.speech import audio
from refzoo.speech.transcribing import pad_clips
from refzoo.speech.transcript import Chunk, Transcript, loops

pytestmark = pytest.mark.filterwarnings("ignore:.*token limit")


@pytest.fixture(scope="module", params=DEVICES)
def model(request, tiny):
    return refzoo.load(tiny("cohere_asr"), request.param)


@given(lengths=st.lists(st.integers(320, 9000), min_size=2, max_size=4), multiple=st.sampled_from([1, 16_000]))
@torch.no_grad()
def test_batched_and_cached_equals_alone_and_uncached(model, lengths, multiple):
    clips, module = [noise(length, seed) for seed, length in enumerate(lengths)], model.module
    ids = torch.tensor([[*model.prompt_ids(), 300]], device=model.device).expand(len(clips), -1)
    step = refzoo.CachedStep(module, memory=module.encode(*pad_clips(clips, model.device, multiple)))
    batched = torch.stack((step(ids[:, :-1]), step(ids[:, -1:])), 1)
    for clip, logits in zip(clips, batched, strict=True):
        close(logits, module(ids[:1], module.encode(*pad_clips([clip], model.device)))[0, -2:])


def test_batches_of_like_lengths_have_one_shape(model):
    with refzoo.capture(model.module, "front_end") as seen:
        model.transcribe([noise(length) for length in (4000, 5000, 6000, 7000)], max_new_tokens=1, batch_size=2)
    first, second = seen["front_end"]
    assert first.shape == second.shape


def test_cross_keys_are_computed_once(model):
    with refzoo.capture(model.module, "model.decoder.layers.0.encoder_attn.?_proj") as seen:
        model.transcribe(noise(4000), max_new_tokens=4)
    assert [len(calls) for calls in seen.values()] == [4, 1, 1, 4]


@pytest.mark.parametrize("length", [560_000, 560_001, 1_700_000])
def test_chunks_are_transformers(length):
    samples = noise(length, 3)
    ours = list(audio.chunks(samples))
    theirs = CohereAsrFeatureExtractor()._split_audio_chunks_energy(torch.from_numpy(samples))
    assert [len(chunk) for _, chunk in ours] == [len(chunk) for chunk in theirs]
    assert all(np.array_equal(chunk, samples[start : start + len(chunk)]) for start, chunk in ours)


def test_a_list_of_long_and_short_clips(model):
    clips = [noise(600_000), (noise(5000, 1), 8000), JFK]
    results = model.transcribe(clips, "EN-us", max_new_tokens=3, batch_size=3)
    assert results == [model.transcribe(clip, max_new_tokens=3, batch_size=1) for clip in clips]
    assert [(len(result.chunks), result.chunks[-1].end) for result in results] == [(2, 37.5), (1, 0.625), (1, 11)]


@pytest.mark.parametrize(
    ("suffix", "rate", "layout"),
    [
        (".flac", 44_100, "stereo"),
        (".mp3", 44_100, "stereo"),
        (".m4a", 48_000, "mono"),
        (".opus", 48_000, "mono"),
        (".wav", 22_050, "7.1"),
    ],
)
def test_copies_decode_to_the_right_length_and_level(tmp_path, suffix, rate, layout):
    original = read_audio(JFK)
    copy = read_audio(write_audio(tmp_path / f"copy{suffix}", original, rate, layout))
    assert len(copy) == pytest.approx(len(original), abs=400)  # AAC pads its last frame
    assert nmse(copy[:170_000], original[:170_000]) < 0.02


def test_arrays_in_any_layout():
    whole = (noise(5000) * 20_000).astype(np.int16)
    stereo = np.stack([whole / 16_384, 0 * whole])
    for given_as in (
        whole,
        stereo,
        stereo.T,
        torch.from_numpy(stereo),
        (whole, 16_000),
        {"array": whole, "sampling_rate": 16_000},
    ):
        assert np.array_equal(read_audio(given_as), whole / 32_768)


def test_bad_audio(model, tmp_path, monkeypatch):
    (tmp_path / "notes.wav").write_text("not audio " * 100)
    bad = {
        "notes.wav.*not audio": tmp_path / "notes.wav",
        "no such file": "absent.wav",
        "too short": noise(319),
        "not finite": noise(999) * np.nan,
    }
    for message, clip in bad.items():
        with pytest.raises(RefzooError, match=message):
            model.transcribe(clip)
    with pytest.raises(RefzooError, match=r"'sv'.*en, fr, de"):
        model.transcribe(JFK, "sv")
    monkeypatch.setattr(audio, "MAX_SECONDS", 10)
    with pytest.raises(RefzooError, match=r"jfk\.wav.*24 hours"):
        model.transcribe(JFK)


@pytest.mark.parametrize("dither", [True, False])
def test_silence_runs_to_the_limit_and_is_flagged(model, dither):
    with pytest.warns(UserWarning, match="token limit.*repeats itself"):
        (chunk,) = model.transcribe(np.zeros(8000), dither=dither).chunks
    assert (len(chunk.token_ids), chunk.stop_reason, chunk.looped) == (246, "context", True)


def test_loops():
    assert loops([9, *[1, 2, 3] * 8, 7])
    assert not loops([*[1, 2, 3] * 7, *range(100), *range(100)])


def test_subtitles_keep_text_as_text():
    chunks = [
        Chunk(0, 31.5, "<b>a</b> &\n\nb --> c", [], "end_token"),
        Chunk(31.5, 60, "", [], "end_token"),
        Chunk(60, 3661.0006, "d", [], "end_token"),
    ]
    transcript = Transcript("", [], chunks, "en", [])
    assert (
        transcript.vtt() == "WEBVTT\n\n00:00:00.000 --> 00:00:31.500\n&lt;b&gt;a&lt;/b&gt; &amp; b --&gt; c\n\n"
        "00:01:00.000 --> 01:01:01.001\nd\n\n"
    )
    assert transcript.srt().endswith("\n\n2\n00:01:00,000 --> 01:01:01,001\nd\n\n")
    assert (transcript.srt().count("-->"), transcript.srt().count("<b>")) == (2, 0)


def test_one_bad_file_loses_no_other(cli, tiny, tmp_path):
    run = cli(
        "transcribe",
        tiny("cohere_asr"),
        "absent.wav",
        JFK,
        "--max-new-tokens",
        3,
        "--json",
        "--format",
        "vtt",
        "-o",
        tmp_path,
    )
    bad, good = json.loads(run.out)
    assert (run.status, bad["error"], len(good["token_ids"])) == (2, "absent.wav: no such file", 3)
    assert (tmp_path / "jfk.vtt").read_text().startswith("WEBVTT")


def test_a_gap_in_the_timestamps_stays_a_gap(tmp_path):
    with av.open(str(tmp_path / "gap.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", rate=16_000, layout="mono")
        for start in (0, 80_000):
            frame = av.AudioFrame.from_ndarray(np.full((1, 16_000), 8192, np.int16), format="s16", layout="mono")
            frame.sample_rate, frame.pts = 16_000, start
            container.mux(stream.encode(frame))
    assert read_audio(tmp_path / "gap.mkv")[::16_000].tolist() == [0.25, 0, 0, 0, 0, 0.25]


def test_damaged_and_cut_files_are_refused(tmp_path):
    data = write_audio(tmp_path / "a.mp3", read_audio(JFK)).read_bytes()
    (tmp_path / "a.mp3").write_bytes(data[:9000] + bytes(300) + data[9300:])
    with pytest.raises(RefzooError, match=r"damaged.* at 2\.9 s"):
        read_audio(tmp_path / "a.mp3")
    (tmp_path / "a.mp3").write_bytes(data[: len(data) // 2])
    with pytest.raises(RefzooError, match="cut short"):
        read_audio(tmp_path / "a.mp3")
    (tmp_path / "a.mp3").write_bytes(data + b"TAG" + bytes(125))
    assert len(read_audio(tmp_path / "a.mp3")) == 176_000


def test_the_output_takes_its_format_from_its_name_and_spares_recordings(cli, tiny, tmp_path):
    command, clip = (
        ("transcribe", tiny("cohere_asr"), JFK, "--max-new-tokens", 3, "-o"),
        write_audio(tmp_path / "a.wav", noise(999)),
    )
    assert (cli(*command, clip).status, len(read_audio(clip))) == (2, 999)
    cli(*command, tmp_path / "a.vtt")
    assert (tmp_path / "a.vtt").read_text().startswith("WEBVTT")
