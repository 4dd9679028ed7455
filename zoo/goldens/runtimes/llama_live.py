"""Runs a GGUF in llama.cpp, through llama-cpp-python, and reads its graph's tensors under our names."""

import ctypes
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from refzoo.goldens.record.inputs import IDS_KEY, Pass, TextToTokenize
from refzoo.loaders.checkpoint import Checkpoint
from refzoo.loaders.containers.sources import open_source
from refzoo.loaders.extras import require_extra
from refzoo.loaders.opening import read_checkpoint
from refzoo.loaders.registry import architecture_for, architecture_in, architecture_of
from refzoo.models import ModelConfig, backbone_of
from refzoo.ops.errors import blame, require

from .llama_graphs import graph_of

# llama-cpp-python does not bind this C++ function, so it is called by its mangled name.
SET_DECISION_ORDER = "_Z34llama_batch_ext_set_decision_orderP15llama_batch_exti20llama_decision_order"
QUESTION_ORDER = 2
OPTION_ORDER = 4
GGML_F32 = 0
GGML_I32 = 26
NODE_DTYPES = {GGML_F32: torch.float32, GGML_I32: torch.int32}
GGML_LOG_ERROR = 4
LEAST_CONTEXT = 32
CONTEXT_STEP = 256  # llama.cpp rounds a context up to a multiple of this.
# Other tasks pool as the file says. `llama-server --rerank` uses rank pooling whatever the file says.
POOLING_TYPES = {"text": "NONE", "decision": "NONE", "rerank": "RANK"}
FRAMING_ROOM = 8  # tokens that a text may have beyond one for each byte


class _Node(ctypes.Structure):
    """The start of `struct ggml_tensor`, in the pinned version."""

    def values(self) -> Tensor:
        """A copy of the first three axes of a node of 32-bit values, outermost first."""
        shape = self.ne[2::-1]
        strides = [step // torch.float32.itemsize for step in self.nb[2::-1]]
        count = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        flat = torch.frombuffer((ctypes.c_float * count).from_address(self.data), dtype=NODE_DTYPES[self.type])
        return flat.as_strided(shape, strides).clone()


_Node._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("ne", ctypes.c_int64 * 4),
    ("nb", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(_Node) * 10),
    ("view_src", ctypes.c_void_p),
    ("view_offs", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
]


class LlamaCpp:
    """One context on the CPU, with a float32 cache and no flash attention, which keeps its rounding smallest.

    Each `Any` here is a ctypes value.
    """

    def __init__(
        self, path: Path, capacity: int, wanted: Collection[str], context: int | None = None, task: str | None = None
    ) -> None:
        require_extra("llama", "running a GGUF in llama.cpp")
        from llama_cpp import _logger, llama_cpp

        self.api = llama_cpp
        self.usual_log = _logger.llama_log_callback
        self.api._lib.ggml_op_name.restype = ctypes.c_char_p
        self.path = path
        self.capacity = max(capacity, LEAST_CONTEXT)
        self.wanted = wanted  # module paths
        checkpoint = _checkpoint(path, task)
        self.row_of = checkpoint.weights().row
        self.task = architecture_of(checkpoint.config).task
        with blame(path):
            advice = "compare a transcribe.cpp dump folder instead"
            require(self.task != "speech", f"llama.cpp cannot run a speech model; {advice}")
            require(task in (None, self.task), f"this is not a {task} model, as the golden's is")
            self.graph = graph_of(checkpoint.config, self.task)
            self.allocated = _allocation(checkpoint.config, self.capacity, context)
        self._seen: dict[str, Tensor] = {}
        self._errors: list[str] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        api = self.api
        # llama.cpp holds only the addresses of these two, so they must live as long as the block.
        on_log = api.llama_log_callback(self._on_log)
        on_node = api.ggml_backend_sched_eval_callback(self._on_node)
        with ExitStack() as stack:
            api.llama_log_set(on_log, None)
            stack.callback(api.llama_log_set, self.usual_log, None)
            api.llama_backend_init()
            loading = api.llama_model_default_params()
            loading.n_gpu_layers = 0
            self.model = api.llama_model_load_from_file(bytes(self.path), loading)
            self._require(self.model)
            stack.callback(api.llama_model_free, self.model)
            self.context = api.llama_init_from_model(self.model, self._context_options(on_node))
            self._require(self.context)
            stack.callback(api.llama_free, self.context)
            if self.task not in POOLING_TYPES:
                cause = f"{self.path}: it has no pooling type, so llama.cpp gives no vector for a text"
                advice = f"`refzoo convert --task {self.task}` writes a copy that has one"
                require(api.llama_pooling_type(self.context) != api.LLAMA_POOLING_TYPE_NONE, f"{cause}; {advice}")
            yield

    def _context_options(self, on_node: Any) -> Any:
        options = self.api.llama_context_default_params()
        options.n_ctx = self.allocated
        options.n_batch = options.n_ubatch = self.capacity
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.type_k = options.type_v = GGML_F32
        options.flash_attn_type = self.api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        options.pooling_type = getattr(self.api, f"LLAMA_POOLING_TYPE_{POOLING_TYPES.get(self.task, 'UNSPECIFIED')}")
        options.embeddings = self.task != "text"
        options.op_offload = False
        options.cb_eval = on_node
        return options

    def tokenize(self, given: TextToTokenize) -> list[int]:
        text = given.text.encode()
        room = len(text) + FRAMING_ROOM
        ids = (self.api.llama_token * room)()
        vocabulary = self.api.llama_model_get_vocab(self.model)
        count = self.api.llama_tokenize(vocabulary, text, len(text), ids, room, given.add_special_tokens, True)
        self._require(count >= 0)
        return ids[:count]

    def forward(self, ids: Sequence[int], start: int = 0, option_rows: Sequence[int] = ()) -> dict[str, Tensor]:
        """Runs `ids` at the positions from `start`; a start of 0 empties the cache. Gives tensors by module path."""
        api = self.api
        self._seen = {}
        if start == 0:
            api.llama_memory_clear(api.llama_get_memory(self.context), True)
        batch = api.llama_batch_ext_init(self.context)
        try:
            self._add_tokens(batch, ids, start)
            if option_rows:
                set_order = api._lib[SET_DECISION_ORDER]
                for row in option_rows:
                    set_order(ctypes.c_void_p(batch), row, OPTION_ORDER)
                set_order(ctypes.c_void_p(batch), len(ids) - 1, QUESTION_ORDER)
            self._require(api.llama_process(self.context, api.LLAMA_PROCESS_TYPE_DECODE, batch) == 0)
        finally:
            api.llama_batch_ext_free(batch)
        return {path: self.graph.in_our_layout(path, values, self.row_of) for path, values in self._seen.items()}

    def _add_tokens(self, batch: Any, ids: Sequence[int], start: int) -> None:
        api = self.api
        is_text = self.task == "text"
        set_output = api.llama_batch_ext_set_output_logits if is_text else api.llama_batch_ext_set_output_embd
        for index, token in enumerate(ids):
            self._require(api.llama_batch_ext_add_token(batch, 0, token) == index)
            api.llama_batch_ext_set_pos(batch, index, ctypes.pointer(api.llama_pos(start + index)))
            set_output(batch, index, True)

    def _require(self, succeeded: object) -> None:
        require(succeeded, f"{self.path}: llama.cpp could not run it ({'; '.join(self._errors[:2])})")

    def _on_log(self, level: int, text: bytes, user_data: object) -> None:
        if level == GGML_LOG_ERROR:
            self._errors.append(text.decode(errors="replace").strip())

    def _on_node(self, address: int, asking: bool, user_data: object) -> bool:
        """llama.cpp first asks whether a node is wanted. It then shows the computed node, and goes on if told to."""
        node = _Node.from_address(address)
        operation = self.api._lib.ggml_op_name(node.op).decode()
        operand = node.src[0].contents.name.decode() if node.src[0] else ""
        path = self.graph.path_of(node.name.decode(), operation, operand)
        if path is None or path not in self.wanted or node.type not in NODE_DTYPES:
            return not asking
        if not asking:
            self._seen[path] = node.values()
        return True


def _checkpoint(path: Path, task: str | None) -> Checkpoint:
    """The file is read for the golden's task where it can be, since it may not say what it is for."""
    file = open_source(path)
    own = architecture_in(file)
    can_serve = task is not None and own is not None and own.task in architecture_for(task).also_reads
    return read_checkpoint(file, task=task if can_serve else None)


def _allocation(config: ModelConfig, least: int, context: int | None) -> int:
    """llama.cpp chooses LongRoPE's factors by the context that it allocates. They must be those of `context`."""
    backbone = backbone_of(config)
    longrope = backbone.rope.longrope if backbone else None
    if longrope is None:
        return least
    original = longrope.original_context
    if context and context > original:
        return max(least, original + 1)
    rounded = math.ceil(least / CONTEXT_STEP) * CONTEXT_STEP
    cause = f"llama.cpp allocates {rounded:,} positions, and so takes LongRoPE's long factors, unlike the golden"
    require(rounded <= original, f"{cause}; make the golden with a context over {original:,}")
    return least


def run_live(
    path: Path,
    task: str,
    passes: Mapping[str, Pass],
    wanted: Collection[str],
    context: int | None = None,
    text: TextToTokenize | None = None,
) -> dict[str, Tensor]:
    """llama.cpp's tensors for a golden's passes, under the golden's keys, and the ids that it makes of `text`.

    `context` is the one that the golden records.
    """
    capacity = max(one.start + len(one.ids) for one in passes.values())
    llama = LlamaCpp(path, capacity, wanted, context, task)
    tensors = {}
    with llama.running():
        if text:
            tensors[IDS_KEY] = torch.tensor(llama.tokenize(text))
        for prefix, one in passes.items():
            for module_path, values in llama.forward(one.ids, one.start, one.option_rows).items():
                tensors[prefix + module_path] = values
    return tensors
