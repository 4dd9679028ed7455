"""A writer replaces only a file of its own kind."""

import hashlib
import shutil

import pytest

import refzoo
from helpers import ROOT, noise
from media import write_audio
from ports import about
from refzoo import RefzooError

RELEASE = ROOT / "tests/release/280491e"
TEXT_GOLDEN = RELEASE / "text.safetensors"
SPEECH_GOLDEN = RELEASE / "speech.safetensors"
WRITERS = {
    "vectors": refzoo.op_vectors,
    "golden": lambda path: refzoo.golden(RELEASE / "text.gguf", path, prompt="It", steps=0, patterns="lm_head"),
    "results": lambda path: refzoo.export_golden(TEXT_GOLDEN, path),
}


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    return {kind: write(root / kind).read_bytes() for kind, write in WRITERS.items()} | {
        "model": (RELEASE / "llama.gguf").read_bytes(),
        "weights": next((RELEASE / "head").rglob("*.safetensors")).read_bytes(),
        "checkpoint": next(RELEASE.glob("lora.gguf.checkpoint-*")).read_bytes(),
        "config": b'{"model_type": "qwen3"}\n',
        "empty": b"",
    }


@pytest.mark.parametrize("writer", WRITERS)
def test_only_its_own_kind_or_an_empty_file_is_replaced(writer, contents, tmp_path):
    path = tmp_path / "out"
    for kind, content in contents.items():
        path.write_bytes(content)
        if kind in (writer, "empty"):
            assert WRITERS[writer](path).read_bytes() == contents[writer]
        else:
            with pytest.raises(RefzooError, match="not overwritten"):
                WRITERS[writer](path)
            assert path.read_bytes() == content


@pytest.mark.parametrize(
    "command", [("golden", "absent.gguf", "--prompt", "It"), ("transcribe", "absent.gguf", TEXT_GOLDEN)]
)
def test_the_refusal_comes_before_the_model_is_opened(command, cli, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    run = cli(*command, "-o", tmp_path / "config.json")
    assert (run.status, "not overwritten" in run.err) == (2, True)


@pytest.mark.parametrize("name", ["tolerances.json", "enc.final.json", "dec.block.0.out.json", "encoder_weights.f32"])
def test_a_dump_spares_other_files(name, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(RefzooError, match="not overwritten"):
        refzoo.export_golden(SPEECH_GOLDEN, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, '{"mine": 1}')]


def test_a_dump_replaces_a_dump(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first = (refzoo.export_golden(SPEECH_GOLDEN, tmp_path) / "enc.final.f32").read_bytes()
    (tmp_path / "enc.final.f32").write_bytes(b"\1" * len(first))
    refzoo.export_golden(SPEECH_GOLDEN, tmp_path)
    assert ((tmp_path / "enc.final.f32").read_bytes(), (tmp_path / "notes.txt").read_text()) == (first, "mine")


@pytest.fixture
def transcribe(cli, tmp_path):
    clip = write_audio(tmp_path / "clip.wav", noise(999))
    return lambda output: cli("transcribe", RELEASE / "speech.gguf", clip, "--max-new-tokens", 2, "-o", output)


@pytest.mark.parametrize("name", ["a.txt", "a", "a.md", "a.wav.en", "a.json", "a.srt", "a.vtt"])
def test_a_transcript_replaces_a_transcript(name, transcribe, tmp_path):
    transcribe(tmp_path / name)
    first = (tmp_path / name).stat()
    assert transcribe(tmp_path / name).status == 0
    assert first.st_size > 1
    assert (tmp_path / name).stat().st_ino != first.st_ino


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"model_type": "qwen3"}\n'),
        ("train.jsonl", '{"audio": "a.wav", "text": "One."}\n'),
        ("train.txt", "text,label\nHello,a\n"),
        ("rows.txt", '{"text": "One."}\n'),
        ("README.md", "# Mine\n\nTwo paragraphs.\n"),
        ("run.py", "print(1)\n"),
        ("notes.srt", "Not subtitles.\n"),
    ],
)
def test_a_transcript_spares_other_texts(name, text, transcribe, tmp_path):
    (tmp_path / name).write_text(text)
    assert (transcribe(tmp_path / name).status, (tmp_path / name).read_text()) == (2, text)


def test_a_golden_has_no_hash_of_a_file_that_it_did_not_run(tmp_path):
    path = shutil.copy(RELEASE / "text.gguf", tmp_path)
    model = refzoo.load(path)
    before = refzoo.golden(model, tmp_path / "before", prompt="It", steps=0)
    digest = hashlib.sha256((RELEASE / "text.gguf").read_bytes()).hexdigest()
    assert about(before)["model"]["sha256"] == digest
    refzoo.load(RELEASE / "llama.gguf").save(path)
    with pytest.warns(UserWarning, match="records no hash.*text.gguf changed"):
        after = refzoo.golden(model, tmp_path / "after", prompt="It", steps=0)
    assert (about(after)["model"]["sha256"], about(after)["model"]["files"]) == (None, {"text.gguf": None})
    assert refzoo.compare(before, after, model=model).passed
