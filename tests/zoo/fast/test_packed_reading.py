"""A packed load reads its tiles on several threads. `test_fast.py` checks each format's values."""

import shutil
import threading

import pytest
import torch

import refzoo
from refzoo.fast import matrices, packed


@pytest.mark.parametrize("quant", ["q5_0", "f16"])
def test_small_pieces_on_three_threads_in_inference_mode(tiny, monkeypatch, quant):
    path = tiny("llama", quant)  # Its GGUF has the queries' rows in another order.
    monkeypatch.setattr(matrices, "VALUES_IN_A_READING", 1)
    with monkeypatch.context() as patch, torch.inference_mode():
        patch.setattr(torch, "get_num_threads", lambda: 3)
        model = refzoo.load(path, packed=True)
    torch.testing.assert_close(model.module.state_dict(), refzoo.load(path).module.state_dict(), atol=0, rtol=0)


def test_a_reading_thread_reports_a_file_that_was_cut(tiny, tmp_path, monkeypatch):
    path = tmp_path / "model.gguf"
    shutil.copy(tiny("qwen3", "q8_0"), path)
    monkeypatch.setattr(packed, "guard_optimizers", lambda: path.write_bytes(b""))
    with pytest.raises(refzoo.RefzooError, match=r"model\.gguf.*changed after it was opened"):
        refzoo.load(path, packed=True)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("packing")]
