"""Two GPUs, "sim:0" and "sim:1", with real values, on a PyTorch that has none. refzoo takes them for CUDA's.

They keep CUDA's rules on which tensors may meet, count what would wait for or copy from the host, and capture and
replay graphs. They know nothing of CUDA's kernels, speed, autocast or memory. PyTorch's private interfaces are
used, and cannot be undone, so these tests run in a process of their own.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
from torch.utils import backend_registration

aten = torch.ops.aten
COUNT = 2
CPU = torch.device("cpu")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd  # Such an operator is made of others.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
ASSERTING = (aten.embedding, aten.index_select, aten.gather, aten.scatter_, aten.nll_loss_forward, *INDEXING)
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
counts = Counter()  # of "operations", "syncs" and "uploads"
capturing = []  # the graph that is being captured, if any
libraries = []  # Kernels stay registered while their library lives.


class DeviceSideAssert(BaseException):
    """On CUDA the GPU would now be useless until the process ends, so no `except Exception` may hide this."""


class GpuTensor(torch.Tensor):
    """`host` holds its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, host, device):
        with torch.inference_mode(host.is_inference()):
            layout = (host.shape, host.stride(), host.storage_offset())
            tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=device)
        tensor.host = host
        return tensor

    def __init__(self, host, device):
        pass

    def __repr__(self):
        return f"{self.host} on {self.device}"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError(f"can't convert a tensor on {self.device} to numpy")

    def data_ptr(self):
        return self.host.data_ptr()

    def as_subclass(self, kind):
        return self

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.host = other.host

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        return dispatch(operator, *arguments, **(keywords or {}))


def dispatch(operator, *arguments, **keywords):
    if is_composite(operator):
        return operator._op_dk(COMPOSITE, *arguments, **keywords)
    if operator is aten.histc.default and not arguments[0].is_floating_point():  # Only CUDA's takes whole numbers.
        return dispatch(operator, arguments[0].float(), *arguments[1:], **keywords).to(arguments[0].dtype)
    tensors = tensors_in([*arguments, *keywords.values()])
    device = result_device(operator, arguments, keywords, tensors)
    if not operator.is_view:
        counts["operations"] += 1
    if waits_for_values(operator, tensors):
        note("syncs", operator)

    on_host = host_side(arguments), {name: host_side(value) for name, value in keywords.items()}
    with capturing[0].recording(operator, *on_host) if capturing else nullcontext([]) as recorded:
        try:
            results = operator(*on_host[0], **on_host[1])
        except (IndexError, RuntimeError) as error:
            if operator.overloadpacket in ASSERTING and "out of" in str(error):
                raise DeviceSideAssert(f"{operator}: {error}") from None
            raise
        recorded.append(results)

    def placed(result):
        if isinstance(result, list | tuple):
            return [placed(one) for one in result]
        if not isinstance(result, torch.Tensor):
            return result
        written = next((one for one in tensors if host_side(one) is result), None)
        if written is None or not operator._schema.is_mutable:
            return result if device == CPU else GpuTensor(result, device)
        if (written.shape, written.stride()) != (result.shape, result.stride()):
            written.data = GpuTensor(result, device)
        return written

    return tuple(placed(results)) if isinstance(results, tuple) else placed(results)


@cache
def is_composite(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE)


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def host_side(value):
    if isinstance(value, list | tuple):
        return [host_side(item) for item in value]
    if isinstance(value, torch.device):
        return CPU
    return value.host if isinstance(value, GpuTensor) else value


def result_device(operator, arguments, keywords, tensors):
    """Raises where CUDA would refuse the mixture of devices."""
    family = operator.overloadpacket
    if family in (aten.copy_, aten._to_copy):
        source = tensors[-1].device
        target = numbered(keywords.get("device") or tensors[0].device)
        if (source == CPU) != (target == CPU):
            note("uploads" if source == CPU else "syncs", operator)
        return target
    if keywords.get("device"):
        return numbered(keywords["device"])
    if family in INDEXING and isinstance(arguments[0], GpuTensor):
        on_cpu = [index for index in arguments[1] if index is not None and index.is_cpu]
        for _ in on_cpu:
            note("uploads", operator)
        tensors = [tensor for tensor in tensors if not any(tensor is index for index in on_cpu)]
    # A number on the CPU may meet any tensor, unless it is written to.
    written = tensors[:1] if operator._schema.is_mutable and "out" not in keywords else []
    devices = {tensor.device for tensor in written} | {one.device for one in tensors if one.ndim or not one.is_cpu}
    if len(devices) > 1 and family is not aten.is_set_to:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}, in {operator}")
    return devices.pop()


def numbered(device):
    return CPU if device.type == "cpu" else torch.device("sim", device.index or 0)


def waits_for_values(operator, tensors):
    if operator.overloadpacket in INDEXING:
        return any(index.dtype == torch.bool for index in tensors[1:])
    if operator.overloadpacket is aten._grouped_mm:
        return tensors[0].dtype != torch.bfloat16
    return not READS_VALUES.isdisjoint(operator.tags)


def note(what, operator):
    counts[what] += 1
    if capturing:
        raise RuntimeError(f"operation not permitted when stream is capturing: {operator} {what}")


class Graph:
    """A replay runs the captured operators again on the same memory, and no Python."""

    def __init__(self):
        self.steps = []
        self.overwritten = []

    @contextmanager
    def recording(self, operator, arguments, keywords):
        if operator._schema.is_mutable:
            target = keywords.get("out", arguments[0])
            self.overwritten.append((target, target.clone()))
        results = []
        yield results
        if not operator.is_view:
            self.steps.append((operator, arguments, keywords, *results))

    def replay(self):
        for operator, arguments, keywords, held in self.steps:
            fresh = operator(*arguments, **keywords)
            for target, values in zip(tensors_in(held), tensors_in(fresh), strict=True):
                target.copy_(values)


@contextmanager
def capture(graph, **options):
    """As on CUDA, capturing changes no tensor."""
    capturing.append(graph)
    try:
        yield
    finally:
        capturing.clear()
        for target, values in reversed(graph.overwritten):
            if target.shape == values.shape:
                target.copy_(values)


class Stream:
    def __init__(self, device):
        pass

    def wait_stream(self, other):
        pass


class Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return COUNT

    def device(self, device):
        return nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


def install():
    from refzoo import devices, loading
    from refzoo.evaluation import evaluating

    backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
    kernels = torch.library.Library("aten", "IMPL")
    libraries.append(kernels)
    for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
        kernels.impl(factory, partial(dispatch, factory), "PrivateUse1")
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(…, device=)` then copies through the dispatcher.
    torch.autograd.set_multithreading_enabled(False)  # Autograd has a thread for one such device only.

    torch.cuda.device_count = lambda: COUNT
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.stream = nullcontext
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = capture
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    to_dlpack, from_dlpack = torch.to_dlpack, torch.from_dlpack
    torch.to_dlpack = lambda tensor: tensor if isinstance(tensor, GpuTensor) else to_dlpack(tensor)
    torch.from_dlpack = lambda given: given if isinstance(given, GpuTensor) else from_dlpack(given)

    parse_device = devices.parse_device

    def parse_simulated(device):
        parsed = parse_device(str(device).replace("sim", "cuda"))
        return torch.device(str(parsed).replace("cuda", "sim"))

    for module in (devices, loading, evaluating):
        module.parse_device = parse_simulated
