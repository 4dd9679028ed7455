"""The kernels on machines unlike this one: an older processor, or nowhere to keep compiled code."""

import errno
import os
import re
import shutil
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from llvmlite import binding, ir
from numba.core import caching

import refzoo
from helpers import close
from refzoo.conformance.block_files import write_random_blocks
from refzoo.fast.cpu import panel_kernel, program, tile_code, vectors
from refzoo.fast.cpu.block_kernels import KERNEL
from refzoo.fast.cpu.compiling import c_function
from refzoo.fast.cpu.dense_kernels import read_weight
from refzoo.fast.cpu.instructions import exp_of_negative
from refzoo.fast.cpu.tiles import LANES, LAYOUTS
from refzoo.tiny_models import tiny_model

PACKED_EQUALS_DENSE = """
import sys, warnings, torch, refzoo
from refzoo.fast.cpu import compiling

warnings.simplefilter("error", UserWarning)
print(compiling.CONVERTS_HALVES, compiling.HAS_AVX512, compiling.BYTES_LOOKED_UP)
for path in sys.argv[1:]:
    packed, dense = refzoo.load(path, packed=True), refzoo.load(path)
    expected = dense.logits("It is what it is")
    torch.testing.assert_close(packed.logits("It is what it is"), expected, atol=2e-5, rtol=0)
    assert packed.generate("It is", 4).token_ids == dense.generate("It is", 4).token_ids
"""
# Of each kind of processor: its triple, its name, what the kernels are told of it, and instructions that it must get.
FOREIGN = {
    "ARM": ("aarch64-linux-gnu", "generic", 0, 1, "fmla"),
    "AVX2": ("x86_64-linux-gnu", "haswell", 32, 1, r"vfmadd\w+ps.*ymm"),
    "AVX-512": ("x86_64-linux-gnu", "znver4", 64, 4, r"vfmadd\w+ps.*zmm"),
}


def test_every_half_is_widened_exactly_without_an_instruction_for_it(monkeypatch):
    monkeypatch.setattr(vectors, "CONVERTS_HALVES", False)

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
@pytest.mark.parametrize(
    ("name", "needed", "told"), [("x86-64-v2", "sse4.2", "False False 0"), ("haswell", "avx2", "True False 32")]
)
def test_packed_weights_on_an_older_x86(tiny, tmp_path, name, needed, told):
    if not binding.get_host_cpu_features().get(needed):
        pytest.skip(f"this processor has no {needed}")
    levels = shutil.copy(tiny("qwen3", "q8_0"), tmp_path / "levels.gguf")
    write_random_blocks(levels, "IQ4_XS", seed=0)
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path), "TQDM_DISABLE": ""}
    command = [sys.executable, "-c", PACKED_EQUALS_DENSE, tiny("qwen3", "q8_0"), tiny("qwen3", "f16"), levels]
    done = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert done.stdout.strip() == told
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Compiling the kernels") == 1


@pytest.mark.parametrize("processor", FOREIGN)
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q5_1", "Q6_K", "IQ4_XS"])
def test_the_kernels_compile_for_another_processor(monkeypatch, processor, kind):
    triple, name, bytes_looked_up, tiles, instruction = FOREIGN[processor]
    monkeypatch.setattr(vectors, "BYTES_LOOKED_UP", bytes_looked_up)
    monkeypatch.setattr(panel_kernel, "TILES", tiles)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vectors.I64] * 7), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    reader = tile_code.TileReader(builder, LAYOUTS[kind], *function.args[:2])
    tile_code.emit_product([reader], *function.args[2:5])
    tile_code.emit_values(reader, *function.args[2:6])
    panel_kernel.emit_panel_product(reader, 2, *function.args[2:])
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=name)
    assert re.search(instruction, machine.emit_assembly(binding.parse_assembly(str(module))))


@pytest.mark.parametrize("tiles", [1, 4])
def test_a_panel_of_either_width_is_right(tmp_path, monkeypatch, tiles):
    """The width follows the processor's registers, so each machine would otherwise test only its own."""
    monkeypatch.setattr(panel_kernel, "TILES", tiles)
    monkeypatch.setattr(panel_kernel, "WIDTH", tiles * LANES)
    kernel = numba.cfunc(KERNEL)(panel_kernel._product)
    monkeypatch.setattr(program, "panel_kernel", lambda: kernel)
    path = tiny_model("qwen3", hidden_size=288, vocab_size=517).save(tmp_path / "model.gguf", "q4_0")
    head = refzoo.load(path, packed=True).module.lm_head
    x = torch.randn(13, 288, generator=torch.Generator().manual_seed(0))
    close(head.matrix._kernel_product(x, 517), x @ head.dense().T, 2e-5)


def test_the_vectorised_exp_is_exact_to_float32():
    x = np.linspace(-87, 0, 20_001, dtype=np.float32)
    ours = np.array([exp_of_negative(value) for value in x])
    assert np.abs(ours / np.exp(x.astype(np.float64)) - 1).max() < 2e-7
    assert [exp_of_negative(np.float32(value)) for value in (-np.inf, -200, 0)] == [0, 0, 1]
    assert np.isnan(exp_of_negative(np.float32("nan")))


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
