"""A run's log replaces only a log."""

import json

import pytest

import refzoo
from refzoo import RefzooError
from refzoo.training.loop import Trainer

STEP = '{"step": 7, "epoch": 1, "loss": 6.1, "lr": 0.0002, "grad_norm": null}\n'


@pytest.fixture
def finetune(tiny, tmp_path):
    return lambda: refzoo.finetune(tiny("llama"), [{"text": "It is"}], tmp_path / "out.gguf", "full", epochs=1)


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("text", ['{"text": "It is"}\n', "GGUF", '{"step": 1}', STEP + "My notes\n", STEP + "Mine"])
def test_another_file_is_refused_before_training(finetune, tmp_path, monkeypatch, text, linked):
    log = tmp_path / "out.gguf.log.jsonl"
    if linked:
        log.symlink_to("mine")
    log.write_text(text)
    monkeypatch.delattr(Trainer, "run")
    with pytest.raises(RefzooError, match=r"out\.gguf\.log\.jsonl: this file is not a training log"):
        finetune()
    assert (log.read_text(), log.is_symlink()) == (text, linked)


@pytest.mark.parametrize("text", [STEP * 2, STEP + STEP[:20]])
def test_an_earlier_log_is_replaced_behind_its_link(finetune, tmp_path, text):
    (tmp_path / "out.gguf.log.jsonl").symlink_to("earlier")
    (tmp_path / "earlier").write_text(text)
    finetune()
    assert json.loads((tmp_path / "earlier").read_text())["step"] == 1


def test_a_link_into_the_hubs_cache_is_not_written_through(finetune, tmp_path):
    blob = tmp_path / "models--a--b/blobs/0123"
    blob.parent.mkdir(parents=True)
    blob.write_text(STEP)
    (tmp_path / "out.gguf.log.jsonl").symlink_to(blob)
    finetune()
    assert blob.read_text() == STEP
