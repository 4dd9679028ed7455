"""The memory check, on control groups that the tests make up."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch

import refzoo
from refzoo.loaders import memory
from refzoo.loaders.memory import free_memory, human_size

CPU = torch.device("cpu")
RAM = 10_000


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=RAM))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.delenv("REFZOO_FREE_MEMORY", raising=False)


@pytest.mark.parametrize(("limit", "expected"), [("max", RAM), ("900", 700), ("100", 0), (str(2 * RAM), RAM)])
def test_a_containers_limit(tmp_path, limit, expected):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 200\nfile 650\n")
    assert free_memory(CPU) == expected


def test_swap_counts_where_the_system_tells_it(monkeypatch):
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=500))
    assert free_memory(CPU) == RAM + 500
    monkeypatch.setattr(psutil, "swap_memory", Mock(side_effect=RuntimeError("PdhAddEnglishCounterW failed")))
    assert free_memory(CPU) == RAM


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("64GB", 64 * 10**9), (" 1.5 gb ", 15 * 10**8), ("2GiB", 2**31), ("4096", 4096), ("Unlimited", sys.maxsize)],
)
def test_the_override_is_a_size(monkeypatch, text, nbytes):
    monkeypatch.setenv("REFZOO_FREE_MEMORY", text)
    assert free_memory(CPU) == nbytes


@pytest.mark.parametrize("text", ["lots", "-1GB", "64 gerbils", "nan", "inf", "1,5GB", "GB", "9" * 400])
def test_a_bad_override_is_refused_by_name(monkeypatch, text):
    monkeypatch.setenv("REFZOO_FREE_MEMORY", text)
    with pytest.raises(refzoo.RefzooError, match=f"REFZOO_FREE_MEMORY is '{text}'"):
        free_memory(CPU)


def test_the_refusal_names_the_override_which_lifts_it(tiny, monkeypatch):
    path = tiny("qwen3")
    with pytest.raises(refzoo.RefzooError, match=r"10\.0 kB are free.*REFZOO_FREE_MEMORY"):
        refzoo.load(path)
    monkeypatch.setenv("REFZOO_FREE_MEMORY", "1GB")
    assert refzoo.load(path).task == "text"


def test_sizes_in_words():
    sizes = [0, 999, 1000, 7_890_000, 16 * 10**9]
    assert [human_size(size) for size in sizes] == ["0 B", "999 B", "1.0 kB", "7.9 MB", "16.0 GB"]
