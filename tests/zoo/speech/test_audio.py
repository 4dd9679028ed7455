"""Whatever sound a file or an array holds is used, or named in a warning."""

import json
import struct
import wave

import av
import numpy as np
import pytest

import refzoo
from helpers import JFK, noise
from refzoo import RefzooError, read_audio
from refzoo.speech.audio import is_silent

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*token limit")
FORMATS = {
    "flac": "flac",
    "mp3": "mp3",
    "m4a": "aac",
    "opus": "libopus",
    "webm": "libopus",
    "aiff": "pcm_s16be",
    "caf": "pcm_s16le",
    "avi": "pcm_s16le",
}


@pytest.fixture(scope="module")
def speech():
    return read_audio(JFK)


def write_wav(path, channels, rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes((np.stack(channels, 1) * 32_768).astype("<i2").tobytes())
    return path


def encode(path, samples, tracks=1):
    options = {"movflags": "faststart"} if path.suffix == ".m4a" else {}
    with av.open(str(path), "w", options=options) as container:
        streams = [container.add_stream(FORMATS[path.suffix[1:]], rate=16_000, layout="mono") for _ in range(tracks)]
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate = 16_000
            frame.pts = 0
            container.mux(stream.encode(frame) + stream.encode(None))
    return path


def with_data_length(length):
    data = JFK.read_bytes()
    place = data.index(b"data") + 4
    return data[:place] + struct.pack("<I", length) + data[place + 4 :]


@pytest.mark.parametrize("gain", [1, 0.9, 0.6])
def test_an_inverted_channel_does_not_cancel_the_sound(speech, tmp_path, gain):
    channels = [speech, -gain * speech]
    for clip in (np.stack(channels), write_wav(tmp_path / "a.wav", channels)):
        with pytest.warns(UserWarning, match="channels cancel"):
            assert np.array_equal(read_audio(clip), speech)


@pytest.mark.parametrize(("start", "end"), [(10_123, 14_567), (150_000, 333_333), (500_001, 528_000)])
def test_a_channel_inverted_for_a_while(speech, start, end):
    left = np.tile(speech, 3)
    right = left.copy()
    right[start:end] *= -1
    with pytest.warns(UserWarning, match="channels cancel"):
        assert np.array_equal(read_audio(np.stack([left, right])), left)


def test_a_pair_that_cancels_among_other_channels(speech):
    other = speech[::-1]
    with pytest.warns(UserWarning, match="3 channels"), pytest.warns(UserWarning, match="channels cancel"):
        mixed = read_audio(np.stack([other, speech, -speech]))
    loud = slice(8_000, 32_000)
    assert np.array_equal(mixed[loud], (other + speech)[loud] / 2)


def test_ordinary_stereo_is_averaged(speech):
    apart = [np.roll(speech, delay) for delay in (4, 12, 16, 64)]
    for right in (speech, 0 * speech, speech[::-1], *apart):
        assert np.array_equal(read_audio(np.stack([speech, right])), (speech + right) / 2)


def test_further_tracks_are_named(speech, tmp_path):
    with pytest.warns(UserWarning, match="2 audio tracks"):
        read_audio(encode(tmp_path / "a.m4a", speech[:8000], tracks=2))


def test_a_wav_cut_short(tmp_path):
    (tmp_path / "a.wav").write_bytes(JFK.read_bytes()[:100_000])
    with pytest.warns(UserWarning, match=r"a\.wav: the audio ends at 3\.1 s of 11\.0 s"):
        read_audio(tmp_path / "a.wav")


@pytest.mark.parametrize("suffix", FORMATS)
def test_other_files_cut_short(speech, tmp_path, suffix):
    path = encode(tmp_path / f"a.{suffix}", speech[:96_000])
    read_audio(path)
    path.write_bytes(path.read_bytes()[: int(0.9 * path.stat().st_size)])
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        read_audio(path)
    assert any("cut short" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("suffix", ["flac", "opus", "webm", "m4a"])
def test_damage_in_the_middle(speech, tmp_path, suffix):
    path = encode(tmp_path / f"a.{suffix}", speech[:96_000])
    data = path.read_bytes()
    middle = len(data) // 2
    path.write_bytes(data[:middle] + np.random.default_rng(0).bytes(5000) + data[middle + 5000 :])
    with pytest.warns(UserWarning, match="damaged at|cut short"):
        read_audio(path)


@pytest.mark.parametrize("length", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_streamed_wav_is_whole(speech, tmp_path, length):
    (tmp_path / "a.wav").write_bytes(with_data_length(length))
    assert np.array_equal(read_audio(tmp_path / "a.wav"), speech)


@pytest.mark.parametrize("length", [2, 32_000, 340_000])
def test_a_wav_header_hides_no_samples(speech, tmp_path, length):
    (tmp_path / "a.wav").write_bytes(with_data_length(length))
    with pytest.warns(UserWarning, match=r"the file holds 11\.0 s"):
        assert np.array_equal(read_audio(tmp_path / "a.wav"), speech)


def test_tags_after_a_wav_are_not_sound(speech, tmp_path):
    title = b"LIST" + struct.pack("<I", 1012) + b"INFOINAM" + struct.pack("<I", 1000) + b"\xe9" * 1000  # not UTF-8
    for tail in (title, b"ID3\x03" + bytes(996), bytes(1000)):
        (tmp_path / "a.wav").write_bytes(JFK.read_bytes() + tail)
        assert np.array_equal(read_audio(tmp_path / "a.wav"), speech)


def test_files_joined_end_to_end(speech, tmp_path):
    for path in (write_wav(tmp_path / "a.wav", [speech]), encode(tmp_path / "a.aiff", speech)):
        path.write_bytes(path.read_bytes() * 2)
        with pytest.warns(UserWarning, match="only one is used|are not used"):
            read_audio(path)


@pytest.mark.parametrize("rate", [1, 999, 2_000_000])
def test_files_and_arrays_have_the_same_rates(speech, tmp_path, rate):
    for clip in ((speech[:2000], rate), write_wav(tmp_path / "a.wav", [speech[:2000]], rate)):
        with pytest.raises(RefzooError, match=f"sample rate {rate} "):
            read_audio(clip)


def test_silence(speech):
    hiss = np.random.default_rng(0).normal(size=48_000)
    assert all(map(is_silent, (0 * hiss, 0 * hiss + 0.1, 3e-5 * hiss, 1e-3 * hiss)))
    assert not any(map(is_silent, (speech, speech / 1000, np.pad(speech[8000:12_000], 200_000), 0.1 * hiss)))


def test_a_hiss_that_starts_stops_or_clicks_is_silence(speech):
    hiss = 5e-4 * np.random.default_rng(0).standard_normal(30 * 16_000)
    later = np.arange(len(hiss)) > 16.03 * 16_000
    clicks = np.zeros_like(hiss)
    clicks[8000] = 0.05
    clicks[99_000:99_200] = np.resize([0.9, -0.9], 200)
    fade = np.linspace(0, 1, len(hiss))
    for quiet in (hiss * later, hiss * ~later, hiss * (1 + 2 * later), hiss * fade, hiss + clicks, clicks):
        assert is_silent(quiet)
        for sound in (speech / 50, speech[8000:12_000] / 50):
            assert not is_silent(quiet + np.pad(sound, (len(quiet) - len(sound), 0)))


def test_a_silent_chunk_is_flagged(tiny, cli, tmp_path):
    model = refzoo.load(tiny("cohere_asr"))
    with pytest.warns(UserWarning, match="chunk at 00:00:00.000 is silent"):
        silent, heard = model.transcribe([np.zeros(4000), noise(4000)], max_new_tokens=2)
    assert (silent.chunks[0].silent, heard.chunks[0].silent) == (True, False)
    assert "is silent" in silent._repr_html_()
    path = write_wav(tmp_path / "a.wav", [np.zeros(4000)])
    run = cli("transcribe", tiny("cohere_asr"), path, "--max-new-tokens", 2, "--json")
    assert json.loads(run.out)["chunks"][0]["silent"] is True


def test_numpy_numbers_are_numbers(tiny):
    model = refzoo.load(tiny("cohere_asr"))
    expected = model.transcribe(noise(4000), sample_rate=8000, max_new_tokens=127, batch_size=2)
    for rate in (np.int16(8000), np.float16(8000)):
        assert (
            model.transcribe(noise(4000), sample_rate=rate, max_new_tokens=np.int8(127), batch_size=np.uint8(2))
            == expected
        )
