"""Which path serves a packed product: the faster on this machine, and a user is told where it is slow."""

import shutil
from types import SimpleNamespace

import pytest
import torch

import refzoo
from helpers import close
from refzoo.conformance.block_files import write_random_blocks
from refzoo.fast.cpu import program, races
from refzoo.fast.cpu.block_kernels import MOST_STREAMS, row_kernel
from refzoo.fast.matrices import Matrix
from refzoo.tiny_models import tiny_model


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("REFZOO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(races, "_results", {})


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A file whose head is large enough to be timed."""
    return tiny_model("qwen3", vocab_size=1024).save(tmp_path_factory.mktemp("wide") / "model.gguf", "q4_0")


def in_a_new_run(kernel_seconds, monkeypatch, job="job"):
    """Whether the kernel wins, on a clock that each runner sets itself."""
    monkeypatch.setattr(races, "_results", {})
    monkeypatch.setattr(races, "timeit", lambda runner, number: runner())
    return races.first_wins(job, lambda: (lambda: kernel_seconds, lambda: 1))


@pytest.mark.parametrize(("seconds", "wins"), [(0.5, True), (2, False)])
def test_a_race_is_run_once_for_each_processor_and_job(monkeypatch, seconds, wins):
    assert in_a_new_run(seconds, monkeypatch) is wins
    assert in_a_new_run(1 / seconds, monkeypatch) is wins
    assert in_a_new_run(1 / seconds, monkeypatch, "another job") is not wins
    monkeypatch.setattr(races, "target", lambda: ("another", "processor", ""))
    assert in_a_new_run(1 / seconds, monkeypatch) is not wins


def test_a_race_is_run_where_nothing_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file, where the folder would be")
    assert in_a_new_run(0.5, monkeypatch)
    assert not in_a_new_run(2, monkeypatch)


@pytest.mark.parametrize(("wins", "loser"), [(True, "_torch_product"), (False, "_kernel_product")])
def test_the_winner_serves_the_product(wide, monkeypatch, wins, loser):
    head = refzoo.load(wide, packed=True).module.lm_head
    monkeypatch.setattr(races, "_first_is_faster", lambda first, second: wins)
    monkeypatch.setattr(Matrix, loser, lambda *_: pytest.fail("the loser ran"))
    x = torch.randn(100, head.in_features, generator=torch.Generator().manual_seed(0))
    close(head(x), x @ head.dense().T, 2e-5)


@pytest.mark.parametrize(("wins", "count"), [(True, 1), (False, MOST_STREAMS)])
def test_a_race_chooses_the_streams(wide, monkeypatch, wins, count):
    head = refzoo.load(wide, packed=True).module.lm_head
    monkeypatch.setattr(races, "_first_is_faster", lambda first, second: wins)
    asked = []
    monkeypatch.setattr(program, "row_kernel", lambda *given: asked.append(given) or row_kernel(*given))
    head.matrix._kernel_product(torch.ones(1, head.in_features), head.out_features)
    assert asked[-1] == (head.matrix.kind, count)


def test_without_openmp_the_results_are_the_same_and_a_warning_says_so(wide, two_threads, monkeypatch):
    monkeypatch.setattr(program, "_openmp", program._openmp.__wrapped__)
    monkeypatch.setattr(program, "ctypes", SimpleNamespace())
    with pytest.warns(UserWarning, match="OpenMP cannot be reached, so the kernels have one thread"):
        logits = refzoo.load(wide, packed=True).logits("It is what it is")
    close(logits, refzoo.load(wide).logits("It is what it is"), 2e-5)


def test_a_type_without_a_kernel_is_named_at_the_load(tiny, tmp_path):
    path = shutil.copy(tiny("qwen3", "q8_0"), tmp_path / "model.gguf")
    write_random_blocks(path, "IQ3_S", seed=0)
    with pytest.warns(UserWarning, match=r"no kernel for IQ3_S, so \d+ of \d+ matrices"):
        refzoo.load(path, packed=True)
