"""The benchmark of `make gpu`, at a size that the simulated GPU can run. Its figures mean nothing here."""

from functools import partial
from importlib import import_module

import pytest
import torch

from helpers import ROOT, needs_simulation
from refzoo.ops.blocks import dequantize

pytestmark = [pytest.mark.gpu, needs_simulation]
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}


def test_one_report_has_the_tests_and_each_target(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu
    import gpu_parts

    import_module("refzoo.fast.cuda.kernels")

    # The interpreter would take minutes.
    monkeypatch.setattr(torch.ops.refzoo, "unpack", lambda blocks, columns, kind: dequantize(blocks, kind))
    monkeypatch.setattr(
        torch.ops.refzoo, "packed_product", lambda blocks, x, kind: (x.float() @ dequantize(blocks, kind).T).to(x.dtype)
    )
    small = {"sizes": SIZES, "steps": 8, "rounds": 1, "trained_tokens": 40}
    monkeypatch.setattr(gpu_parts, "Benchmark", partial(gpu_parts.Benchmark, device="sim:0", **small))
    monkeypatch.setattr(gpu, "run_tests", lambda: (True, [f"{ROOT}/tests: 3 passed"]))
    monkeypatch.setattr(gpu, "machine", list)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 25e9)

    assert not gpu.report(tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert "Traceback" not in text, text
    assert "The tests passed. NOT all targets are met." in text
    assert text.count("tokens/s") == 2
    assert "| 25.0 GB at the peak | 24 GB or less | MISSED |" in text
    assert "./tests: 3 passed" in text
