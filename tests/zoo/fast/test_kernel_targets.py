"""The kernels on machines unlike this one: an older processor, or nowhere to keep compiled code."""

import errno
import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core import caching

import refzoo
from refzoo.fast.cpu import halves
from refzoo.fast.cpu.compiling import c_function
from refzoo.fast.cpu.dense_kernels import read_weight

PACKED_EQUALS_DENSE = """
import sys, torch, refzoo
from refzoo.fast.cpu import block_kernels, compiling

assert (compiling.CONVERTS_HALVES, block_kernels.WIDE) == (False, 4)
for path in sys.argv[1:]:
    packed, dense = refzoo.load(path, packed=True), refzoo.load(path)
    torch.testing.assert_close(packed.logits("It is what it is"), dense.logits("It is what it is"), atol=2e-5, rtol=0)
    assert packed.generate("It is", 4).token_ids == dense.generate("It is", 4).token_ids
"""


def test_every_half_is_widened_exactly_without_an_instruction_for_it(monkeypatch):
    monkeypatch.setattr(halves, "CONVERTS_HALVES", False)

    @numba.njit
    def widen(address, out):
        for index in range(len(out)):
            out[index] = read_weight("F16", address, index)

    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    ours = np.empty(2**16, np.float32)
    widen(every_half.ctypes.data, ours)
    numbers = ~np.isnan(every_half)
    assert np.isnan(ours[~numbers]).all()
    assert ours[numbers].tobytes() == every_half[numbers].astype(np.float32).tobytes()


@pytest.mark.oracle
@pytest.mark.skipif(platform.machine() != "x86_64", reason="F16C is an extension of x86")
def test_packed_weights_on_x86_without_f16c(tiny, tmp_path):
    target = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    files = [tiny("qwen3", "q8_0"), tiny("qwen3", "f16")]
    subprocess.run([sys.executable, "-c", PACKED_EQUALS_DENSE, *files], env=os.environ | target, check=True)


def double(number):
    return 2 * number


def compiled_double_of(number):
    function = c_function(double, numba.int64(numba.int64))
    return function.ctypes(number)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def test_code_compiles_where_no_folder_can_be_written(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "makedirs", refuse)
    assert compiled_double_of(21) == 42


def test_code_compiles_where_the_disk_is_full(cache_folder, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(caching.IndexDataCacheFile, "save", refuse)
    assert compiled_double_of(21) == 42


@pytest.mark.parametrize("kept", [0, 40])
def test_code_compiles_where_the_cache_is_cut_short(cache_folder, kept):
    compiled_double_of(21)
    (index,) = cache_folder.rglob("*.nbi")
    os.truncate(index, kept)
    assert compiled_double_of(21) == 42


def test_a_disabled_compiler_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(refzoo.RefzooError, match="NUMBA_DISABLE_JIT"):
        compiled_double_of(21)
