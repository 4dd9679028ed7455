"""The memory check, on trees of control groups that the tests make up."""

import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import refzoo
from refzoo.loaders import cgroups
from refzoo.loaders.memory import free_memory, human_size

CPU = torch.device("cpu")
RAM = 10_000
V1_UNLIMITED = 9223372036854771712
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")


@pytest.fixture
def free(tmp_path, monkeypatch):
    """The free memory of a process in `group`, where `files` are the tree from the group `mounted` down."""

    def measure(version, files, group="/job/step", mounted="/", swap=0):
        tree = tmp_path / "control groups"
        for name, value in files.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(f"{value}\n")
        folder = str(tree).replace(" ", r"\040")
        source = {1: "cgroup cgroup rw,cpu,memory", 2: "cgroup2 cgroup2 rw"}[version]
        (tmp_path / "mountinfo").write_text(
            f"20 1 8:1 / / rw - ext4 /dev/root rw\n30 20 0:9 {mounted} {folder} rw shared:4 - {source}\n"
        )
        (tmp_path / "cgroup").write_text({1: f"5:pids:/\n4:cpu,memory:{group}\n0::/\n", 2: f"0::{group}\n"}[version])
        monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=RAM))
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=swap))
        monkeypatch.delenv("REFZOO_FREE_MEMORY", raising=False)
        return free_memory(CPU)

    return measure


@linux_only
@pytest.mark.parametrize(
    ("files", "swap", "expected"),
    [
        ({}, 0, RAM),
        ({"job/step/memory.max": "max"}, 500, RAM + 500),
        ({"job/step/memory.max": 900, "job/step/memory.current": 200}, 0, 700),
        ({"job/step/memory.max": 900, "job/step/memory.high": 600}, 0, 600),
        ({"job/step/memory.max": 900, "job/memory.max": 2000, "job/memory.current": 1700}, 0, 300),
        ({"job/step/memory.max": "max", "memory.max": 800, "other/memory.max": 1}, 0, 800),
        (
            {
                "job/memory.max": 900,
                "job/memory.current": 850,
                "job/memory.stat": "file 700\nshmem 200\nactive_file 100\ninactive_file 400\nslab_reclaimable 10",
            },
            0,
            560,
        ),
        ({"job/memory.max": 900, "job/memory.swap.max": "max"}, 500, 1400),
        ({"job/memory.max": 900, "job/step/memory.swap.max": 0}, 500, 900),
        ({"job/step/memory.max": 900, "job/memory.swap.max": 300, "job/memory.swap.current": 100}, 500, 1100),
        ({"job/memory.max": 900, "job/memory.current": 950}, 0, 0),
    ],
)
def test_version_2_limits(free, files, swap, expected):
    assert free(2, files, swap=swap) == expected


@linux_only
@pytest.mark.parametrize(
    ("files", "swap", "expected"),
    [
        ({"job/step/memory.limit_in_bytes": V1_UNLIMITED}, 500, RAM + 500),
        ({"job/step/memory.limit_in_bytes": 900, "job/step/memory.usage_in_bytes": 200}, 500, 1200),
        (
            {
                "job/step/memory.limit_in_bytes": V1_UNLIMITED,
                "job/memory.limit_in_bytes": 900,
                "job/memory.usage_in_bytes": 850,
                "job/memory.stat": "inactive_file 0\ntotal_active_file 100\ntotal_inactive_file 400",
            },
            0,
            550,
        ),
        (
            {
                "job/memory.limit_in_bytes": 900,
                "job/memory.memsw.limit_in_bytes": 1100,
                "job/memory.memsw.usage_in_bytes": 50,
            },
            500,
            1050,
        ),
        ({"job/step/memory.stat": "hierarchical_memory_limit 600\nhierarchical_memsw_limit 700"}, 500, 700),
    ],
)
def test_version_1_limits(free, files, swap, expected):
    assert free(1, files, swap=swap) == expected


@linux_only
@pytest.mark.parametrize(("version", "limit"), [(1, "memory.limit_in_bytes"), (2, "memory.max")])
def test_a_container_that_mounts_only_its_own_branch(free, version, limit):
    files = {limit: 900, f"inner/{limit}": 400}
    assert free(version, files, group="/docker/abc", mounted="/docker/abc") == 900
    assert free(version, files, group="/docker/abc/inner", mounted="/docker/abc") == 400
    assert free(version, files, group="/elsewhere", mounted="/docker/abc") == RAM
    assert free(version, files, group="/../elsewhere") == RAM


@linux_only
def test_swap_does_not_lift_a_limit_on_the_address_space(free, monkeypatch):
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(vms=300, data=100))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, resource: (1000, 1000))
    assert free(2, {}, swap=500) == 700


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
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=RAM))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    with pytest.raises(refzoo.RefzooError, match=r"10\.0 kB are free.*REFZOO_FREE_MEMORY"):
        refzoo.load(path)
    monkeypatch.setenv("REFZOO_FREE_MEMORY", "1GB")
    assert refzoo.load(path).task == "text"


def test_sizes_in_words():
    sizes = [0, 999, 1000, 7_890_000, 16 * 10**9]
    assert [human_size(size) for size in sizes] == ["0 B", "999 B", "1.0 kB", "7.9 MB", "16.0 GB"]
