"""Whatever sound a file or an array holds is used, or the clip is refused."""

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
    "wav": "pcm_s16le",
    "mkv": "flac",
}


@pytest.fixture(scope="module")
def speech():
    return read_audio(JFK)


def write_wav(path, channels, rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes((np.stack(channels, 1) * 32_768).astype("<i2").tobytes())
    return path


def encode(path, *tracks, default=0):
    options = {"movflags": "faststart"} if path.suffix == ".m4a" else {}
    with av.open(str(path), "w", options=options) as container:
        streams = [container.add_stream(FORMATS[path.suffix[1:]], rate=16_000, layout="mono") for _ in tracks]
        streams[default].disposition = av.stream.Disposition.default.value
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate = 16_000
            frame.pts = 0
            container.mux(stream.encode(frame) + stream.encode(None))
    return path


def with_data_length(length):
    data = JFK.read_bytes()
    place = data.index(b"data") + 4
    return data[:place] + struct.pack("<I", length) + data[place + 4 :]


@pytest.mark.parametrize("gain", [1, 0.9])
def test_an_inverted_channel_does_not_cancel_the_sound(speech, tmp_path, gain):
    channels = [speech, -gain * speech]
    for clip in (np.stack(channels), write_wav(tmp_path / "a.wav", channels), np.stack([0 * speech, *channels], 1)):
        assert np.array_equal(read_audio(clip), speech)


def test_rows_that_could_be_clips_are_refused(speech):
    with pytest.raises(RefzooError, match="several clips, or the channels of one"):
        read_audio(np.stack([speech] * 3))


def test_ordinary_stereo_is_averaged(speech):
    apart = [np.roll(speech, delay) for delay in (4, 12, 16, 64)]
    inverted_for_a_while = np.concatenate([-speech[:50_000], speech[50_000:]])
    for right in (speech, 0 * speech, speech[::-1], -0.5 * speech, inverted_for_a_while, *apart):
        assert np.array_equal(read_audio(np.stack([speech, right])), (speech + right) / 2)


def test_the_default_track_is_read(speech, tmp_path):
    path = encode(tmp_path / "a.mkv", 0 * speech[:8000], speech[:8000], default=1)
    assert np.array_equal(read_audio(path), speech[:8000])


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_cut_short_is_refused(speech, tmp_path, suffix):
    path = encode(tmp_path / f"a.{suffix}", speech[:96_000])
    read_audio(path)
    path.write_bytes(path.read_bytes()[: int(0.9 * path.stat().st_size)])
    with pytest.raises(RefzooError, match=rf"a\.{suffix}: .*cut short"):
        read_audio(path)


@pytest.mark.parametrize("suffix", ["flac", "opus", "webm", "m4a"])
def test_damage_in_the_middle(speech, tmp_path, suffix):
    path = encode(tmp_path / f"a.{suffix}", speech[:96_000])
    data = path.read_bytes()
    middle = len(data) // 2
    path.write_bytes(data[:middle] + np.random.default_rng(0).bytes(5000) + data[middle + 5000 :])
    with pytest.raises(RefzooError, match=r"damaged|cut short"):
        read_audio(path)


@pytest.mark.parametrize("length", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_streamed_wav_is_whole(speech, tmp_path, length):
    (tmp_path / "a.wav").write_bytes(with_data_length(length))
    assert np.array_equal(read_audio(tmp_path / "a.wav"), speech)


@pytest.mark.parametrize("length", [2, 32_000])
def test_a_wav_header_hides_no_samples(speech, tmp_path, length):
    (tmp_path / "a.wav").write_bytes(with_data_length(length))
    with pytest.raises(RefzooError, match="more bytes follow"):
        read_audio(tmp_path / "a.wav")


def test_tags_after_a_wav_are_not_sound(speech, tmp_path):
    title = b"LIST" + struct.pack("<I", 1012) + b"INFOINAM" + struct.pack("<I", 1000) + b"\xe9" * 1000  # not UTF-8
    for tail in (title, b"ID3\x03" + bytes(996), bytes(1000)):
        (tmp_path / "a.wav").write_bytes(JFK.read_bytes() + tail)
        assert np.array_equal(read_audio(tmp_path / "a.wav"), speech)


def test_files_joined_end_to_end(speech, tmp_path):
    for path in (write_wav(tmp_path / "a.wav", [speech]), encode(tmp_path / "a.aiff", speech)):
        path.write_bytes(path.read_bytes() * 2)
        with pytest.raises(RefzooError, match="more bytes follow"):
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
    assert (silent.text, silent.srt(), len(silent.token_ids)) == ("", "", 2)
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
