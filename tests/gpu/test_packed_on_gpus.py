"""The Triton kernels. On the simulated GPU they run in Triton's interpreter."""

import subprocess
import sys
from os import environ

import pytest
import torch

import refzoo
import simulated_gpu
from helpers import GPU, IS_SIMULATED, needs_simulation, nmse, outputs, random_blocks, stored_blocks
from refzoo.fast.cuda import gpu_matrix
from refzoo.fast.cuda.gpu_matrix import KINDS, GpuMatrix
from refzoo.ops.blocks import block_size, dequantize
from training_data import CHATS

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:the Triton kernel", "error:cuda_graph")]
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


@pytest.fixture(scope="module")
def kernels():
    from refzoo.fast.cuda import kernels

    return kernels


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(gpu_matrix, "_verdicts", {})


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    return refzoo.tiny_model("qwen3", **SMALL).save(tmp_path_factory.mktemp("small") / "model.gguf", "q8_0")


@pytest.fixture
def tall_tiles(kernels, monkeypatch):
    """The interpreter takes some 30 ms for each tile, whatever its shape."""
    if IS_SIMULATED:
        monkeypatch.setattr(kernels, "ROWS", kernels.constexpr(256))
        monkeypatch.setattr(kernels, "GROUPS", kernels.constexpr(8))


@pytest.fixture
def small(small_file, tall_tiles):
    return small_file


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "least_columns"), [(1, 16), (7, 528)])
def test_each_kernel_equals_dequantize_on_shapes_that_fill_no_tile(kernels, kind, rows, least_columns):
    torch.manual_seed(rows)
    columns = least_columns + -least_columns % block_size(kind)[0]
    blocks = random_blocks(kind, rows, columns)
    weights = dequantize(blocks, kind).float()
    assert torch.equal(torch.ops.refzoo.unpack(blocks.to(GPU), columns, kind).cpu(), weights)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x = torch.randn(3, columns).to(dtype)
        exact = x.double() @ weights.double().T
        y = torch.ops.refzoo.packed_product(blocks.to(GPU), x.to(GPU), kind).cpu()
        assert y.dtype == dtype
        assert (
            (y - exact).abs() <= torch.finfo(dtype).eps * exact.abs() + 1e-6 * (x.float().abs() @ weights.abs().T)
        ).all()


COMPILE = """
import sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from refzoo.fast.cuda import formats, kernels

for kind in formats.READERS:
    constants = kernels.constants(kind, 768)
    pointers = [(kernels.unpacking_kernel, {"out": "*fp32"})]
    dtypes = ("*fp32", "*bf16", "*fp16") if kind == "Q4_K" else ("*bf16",)
    pointers += [(kernels.product_kernel, {"x": dtype, "y": dtype}) for dtype in dtypes]
    for kernel, own in pointers:
        signature = {"blocks": "*u8", **own, "rows": "i32"} | dict.fromkeys(constants, "constexpr")
        aligned = {(number,): [["tt.divisibility", 16]] for number in range(len(own) + 1)}
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=kernels.OPTIONS)
        assert compiled.asm["cubin"] and f".target sm_{sys.argv[1]}" in compiled.asm["ptx"]
    print(kind)
"""


@needs_simulation
@pytest.mark.parametrize("capability", [75, 90])
def test_each_kernel_compiles(tmp_path, capability):
    variables = environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE, str(capability)], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) == set(KINDS)


@pytest.mark.parametrize("options", [{"cuda_graph": True}, {"gpu_layers": 2}])
def test_a_packed_model_equals_the_dense_one(small, options):
    packed, dense = refzoo.load(small, GPU, packed=True, **options), refzoo.load(small)
    assert nmse(outputs(packed), outputs(dense)) < 1e-10
    assert packed.generate([5, 6], 4) == dense.generate([5, 6], 4)


def test_reordered_columns_and_experts_on_the_cpu(tmp_path, tall_tiles):
    path = refzoo.tiny_model("qwen3_5_moe", **SMALL | {"head_dim": 32}).save(tmp_path / "model.gguf", "q8_0")
    packed = refzoo.load(path, {"": GPU, "*.experts": "cpu"}, packed=True)
    assert not packed.fused
    assert packed.generate([5, 6], 2) == refzoo.load(path).generate([5, 6], 2)


def test_lora_goldens_and_saving(small, tmp_path):
    packed, dense = refzoo.load(small, GPU, packed=True, gpu_layers=2), refzoo.load(small)
    losses = [
        refzoo.finetune(model, CHATS[:1], tmp_path / "tuned.gguf", max_steps=2).last_epoch_loss
        for model in (packed, dense)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    goldens = [
        refzoo.golden(model, tmp_path / f"golden-{model.packed}", prompt=[5, 6], steps=0) for model in (packed, dense)
    ]
    assert refzoo.compare(*goldens[::-1]).passed
    assert packed.save(tmp_path / "a/model.gguf").read_bytes() == dense.save(tmp_path / "b/model.gguf").read_bytes()


@needs_simulation
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_packed_token_takes_at_most_twice_the_dense_operations(small, dtype):
    @torch.inference_mode()
    def operations(packed):
        model = refzoo.load(small, GPU, dtype, packed, cuda_graph=True)
        step = model._step(model.module, [1], 2)
        token = torch.tensor([[5]], device=GPU)
        step(token)
        simulated_gpu.counts.clear()
        model.module(token, cache=step.cache)
        assert set(simulated_gpu.counts) == {"operations"}
        return simulated_gpu.counts["operations"]

    assert operations(True) <= 2 * operations(False)


def test_a_prefill_unpacks_a_matrix_in_one_piece(tmp_path, kernels, monkeypatch):
    matrix = GpuMatrix(stored_blocks(tmp_path, "Q4_K", random_blocks("Q4_K", 40, 256)), torch.device(GPU))
    x = torch.randn(9, 256)
    expected = matrix.multiply(x.to(GPU)).cpu()
    calls = []
    monkeypatch.setattr(
        torch.ops.refzoo, "unpack", lambda *given, real=torch.ops.refzoo.unpack: calls.append(given) or real(*given)
    )
    assert torch.equal(matrix.multiply(x.to(GPU)).cpu(), expected)
    assert len(calls) == 1
    assert nmse(expected, x @ dequantize(matrix.parts[0].cpu(), "Q4_K").T) < 1e-12


@pytest.mark.parametrize("operator", ["packed_product", "unpack"])
def test_a_kernel_that_disagrees_falls_back(small, kernels, unchecked, monkeypatch, operator):
    real = getattr(torch.ops.refzoo, operator)
    monkeypatch.setattr(torch.ops.refzoo, operator, lambda *arguments: real(*arguments) * 1.001)
    packed = refzoo.load(small, GPU, packed=True, cuda_graph=True)
    with (
        pytest.warns(UserWarning, match="the Triton kernel for Q8_0 disagrees with the plain path"),
        pytest.warns(
            UserWarning, match="cuda_graph falls back to the plain modules: no CUDA kernel serves the packed Q8_0"
        ),
    ):
        generated = packed.generate([5, 6], 3, top_logprobs=1)
    assert generated.logprobs == pytest.approx(
        refzoo.load(small).generate([5, 6], 3, top_logprobs=1).logprobs, abs=1e-5
    )


def test_without_triton_it_falls_back(small, unchecked, monkeypatch):
    monkeypatch.delitem(sys.modules, "refzoo.fast.cuda.kernels")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match=r"the Triton kernel for Q8_0 cannot run \(ModuleNotFoundError"):
        assert nmse(outputs(refzoo.load(small, GPU, packed=True)), outputs(refzoo.load(small))) < 1e-10


def test_a_type_without_a_kernel_is_still_right(tmp_path):
    blocks = random_blocks("IQ3_S", 3, 256)
    matrix = GpuMatrix(stored_blocks(tmp_path, "IQ3_S", blocks), torch.device(GPU))
    assert not matrix.has_kernel
    assert torch.equal(matrix.look_up(torch.tensor([2], device=GPU)).cpu(), dequantize(blocks, "IQ3_S")[2:])
