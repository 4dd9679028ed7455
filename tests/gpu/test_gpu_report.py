"""The benchmark of `make gpu`, at a size that the simulated GPU can run. Its figures mean nothing here."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch

from helpers import ROOT, needs_simulation
from refzoo.fast import graph_step, stand_ins
from refzoo.models.qwen3_5 import FULL, LINEAR
from refzoo.ops.blocks import dequantize
from refzoo.tiny_models import tiny_config

pytestmark = [pytest.mark.gpu, needs_simulation]
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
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
    sized = {name: tiny_config(config.model_type).with_layers(1) for name, config in gpu_parts.CONFIGS.items()}
    sized["0.6B"] = replace(sized["0.6B"], **SIZES, tie_word_embeddings=True)
    sized["Qwen3.5"] = replace(sized["Qwen3.5"], num_hidden_layers=2, layer_types=(LINEAR, FULL))
    small = {"configs": sized, "steps": 1, "rounds": 1, "long_tokens": 40}
    monkeypatch.setattr(graph_step, "STEPS_AHEAD", 1)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)  # Inductor knows no such device.
    monkeypatch.setattr(stand_ins, "_compiled_for", stand_ins._compiled_for.__wrapped__)
    monkeypatch.setattr(gpu_parts, "Benchmark", partial(gpu_parts.Benchmark, device="sim:0", **small))
    monkeypatch.setattr(gpu, "run_tests", lambda: (True, [f"{ROOT}/tests: 3 passed"]))
    # transformers looks for kernels on the hub, and refuses a device that it does not know.
    monkeypatch.setattr("transformers.PreTrainedModel.set_use_kernels", lambda *given, **options: None)
    monkeypatch.setattr(gpu, "machine", list)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 25e9)

    assert not gpu.report(tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert "Traceback" not in text, text
    assert "The tests passed. NOT all targets are met." in text
    assert text.count("tokens/s") == 8
    assert "| 25.0 against 25.0 GB: 1.00 times | 0.8 times or less | MISSED |" in text
    assert "| 25.0 GB at the peak | 24 GB or less | MISSED |" in text
    assert "./tests: 3 passed" in text
