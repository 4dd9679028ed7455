"""Files that are not what they should be give a RefzooError that names them."""

import subprocess
import sys

import pytest

import refzoo
from helpers import ROOT, edit_json


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>403</html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(40), "pickle"),
        (b"GGUF\x03\0\0\0" + b"\xff" * 16, "corrupt"),
        (b"GGUF\0\0\0\x03" + bytes(16), "big-endian"),
        (b"\xff" * 7 + b"\0{}", "corrupt"),
    ],
)
def test_failed_downloads(folder, tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    (folder("qwen3") / "model.safetensors").write_bytes(content)
    with pytest.raises(refzoo.RefzooError, match=rf"model\.(gguf|safetensors).*{message}"):
        refzoo.load(tmp_path / ("qwen3" if content.endswith(b"{}") else "model.gguf"))
    with pytest.raises(refzoo.RefzooError, match=r"model\.safetensors"):
        refzoo.load(tmp_path / "qwen3")


def test_a_download_that_stopped(tiny, tmp_path):
    (tmp_path / "half.gguf").write_bytes(tiny("qwen3", "q8_0").read_bytes()[:-1000])
    with pytest.raises(refzoo.RefzooError, match=r"half\.gguf.*cut short"):
        refzoo.load(tmp_path / "half.gguf")


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('no') }}", "{% if %}", "{{ messages.__class__.__mro__[1].x() }}"]
)
def test_a_chat_template_that_fails(folder, template):
    ((root := folder("qwen3")) / "chat_template.jinja").write_text(template)
    with pytest.raises(refzoo.RefzooError, match="qwen3: the chat template failed"):
        refzoo.load(root).chat("Hi")


def test_deep_json(folder):
    value = []
    for _ in range(130):
        value = [value]
    edit_json((root := folder("qwen3")) / "config.json", deep=value)
    with pytest.raises(refzoo.RefzooError, match=r"config\.json.*128 levels"):
        refzoo.load(root)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_corrupt_headers_load_or_are_refused():
    run = subprocess.run([sys.executable, ROOT / "tests/support/corrupt_headers.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_chat_template_that_was_never_downloaded(folder):
    ((root := folder("qwen3")) / "chat_template.jinja").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(refzoo.RefzooError, match=r"chat_template\.jinja.*git lfs"):
        refzoo.load(root)
