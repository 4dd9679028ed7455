"""Runs a GGUF in llama.cpp, through llama-cpp-python, and reads its graph's tensors under our names."""

import ctypes
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from refzoo.loaders.containers.sources import open_source
from refzoo.loaders.dialects.tables import ReorderedRows
from refzoo.loaders.registry import read_checkpoint
from refzoo.models import Decision2Config
from refzoo.ops.errors import RefzooError, require

from ..extras import require_extra

GLOBAL = {
    "embd": "model.embed_tokens",
    "result_norm": "model.norm",
    "result_output": "lm_head",
    "decision_scores": "head",
}
# By a node's name, or by its name and operation, since names repeat. Of two matches the later wins, as a bias's does.
LAYER = {
    "attn_norm": ".input_layernorm",
    **{f"{part}cur {op}": f".self_attn.{part.lower()}_proj" for part in "QKV" for op in ("MUL_MAT", "ADD")},
    **{f"{part}cur_normed": f".self_attn.{part.lower()}_norm" for part in "QK"},
    **{f"{part}cur ROPE": f".self_attn.{part.lower()}_rope" for part in "QK"},
    "kq_soft_max": ".self_attn.attend.probs",
    "kqv_out": ".self_attn.attend",
    "attn_out": ".self_attn.o_proj",
    "ffn_inp": ".attn_residual",
    "ffn_norm": ".post_attention_layernorm",
    **{f"ffn_{part}{bias}": f".mlp.{part}_proj" for part in ("gate", "up") for bias in ("", "_b")},
    "ffn_swiglu": ".mlp.gated",
    "ffn_out": ".mlp.down_proj",
    "l_out": "",
}
SET_DECISION_ORDER = "_Z34llama_batch_ext_set_decision_orderP15llama_batch_exti20llama_decision_order"  # unbound, C++
QUESTION, OPTION = 2, 4
GGML_F32 = 0


class _Node(ctypes.Structure):
    """The start of `struct ggml_tensor`, in the pinned version."""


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
    """One context on the CPU, with a float32 cache and no flash attention, which keeps its rounding smallest."""

    def __init__(self, path: Path, capacity: int, wanted: Collection[str]) -> None:
        require_extra("llama", "running a GGUF in llama.cpp")
        from llama_cpp import llama_cpp

        self.api, self.path, self.capacity, self.wanted = llama_cpp, path, capacity, wanted
        self.api._lib.ggml_op_name.restype = ctypes.c_char_p
        checkpoint = read_checkpoint(open_source(path))
        self.row = checkpoint.weights().row
        self.is_decision = isinstance(checkpoint.config, Decision2Config)
        self._seen: dict[str, Tensor] = {}
        self._errors: list[str] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        from llama_cpp import _logger

        api, with_error = self.api, 4  # ggml's log level

        def log(level: int, text: bytes, _: Any) -> None:
            self._errors += [text.decode(errors="replace").strip()] * (level == with_error)

        callbacks = api.llama_log_callback(log), api.ggml_backend_sched_eval_callback(self._on_node)
        with ExitStack() as stack:
            api.llama_log_set(callbacks[0], None)
            stack.callback(api.llama_log_set, _logger.llama_log_callback, None)
            api.llama_backend_init()
            loading = api.llama_model_default_params()
            loading.n_gpu_layers = 0
            model = self._check(api.llama_model_load_from_file(bytes(self.path), loading))
            stack.callback(api.llama_model_free, model)
            options = api.llama_context_default_params()
            options.n_ctx = options.n_batch = options.n_ubatch = max(self.capacity, 32)
            options.n_threads = options.n_threads_batch = torch.get_num_threads()
            options.type_k = options.type_v = GGML_F32
            options.flash_attn_type, options.pooling_type = (
                api.LLAMA_FLASH_ATTN_TYPE_DISABLED,
                api.LLAMA_POOLING_TYPE_NONE,
            )
            options.embeddings, options.op_offload, options.cb_eval = self.is_decision, False, callbacks[1]
            self.context = self._check(api.llama_init_from_model(model, options))
            stack.callback(api.llama_free, self.context)
            yield

    def forward(self, ids: Sequence[int], start: int = 0, option_rows: Sequence[int] = ()) -> dict[str, Tensor]:
        """Runs `ids` at the positions from `start`; a start of 0 empties the cache. Gives tensors by module path."""
        api, self._seen = self.api, {}
        if not start:
            api.llama_memory_clear(api.llama_get_memory(self.context), True)
        batch = api.llama_batch_ext_init(self.context)
        try:
            for index, token in enumerate(ids):
                self._check(api.llama_batch_ext_add_token(batch, 0, token) == index)
                api.llama_batch_ext_set_pos(batch, index, ctypes.pointer(api.llama_pos(start + index)))
                (api.llama_batch_ext_set_output_embd if self.is_decision else api.llama_batch_ext_set_output_logits)(
                    batch, index, True
                )
            for index, order in (
                {**dict.fromkeys(option_rows, OPTION), len(ids) - 1: QUESTION}.items() if option_rows else ()
            ):
                getattr(api._lib, SET_DECISION_ORDER)(ctypes.c_void_p(batch), index, order)
            self._check(api.llama_process(self.context, api.LLAMA_PROCESS_TYPE_DECODE, batch) == 0)
        finally:
            api.llama_batch_ext_free(batch)
        return {path: self._in_our_layout(path, values) for path, values in self._seen.items()}

    def _check(self, result: Any) -> Any:
        require(result, f"{self.path}: llama.cpp could not run it ({'; '.join(self._errors[:2])})")
        return result

    def _path(self, node: Any) -> str | None:
        name, _, layer = node.name.decode().rpartition("-")
        # Qwen3's output projection has no name, but its weight has.
        if node.src[0] and (
            weight := re.fullmatch(r"blk\.(\d+)\.attn_output\.weight", node.src[0].contents.name.decode())
        ):
            name, layer = "attn_out", weight[1]
        if not name or not layer.isdigit():
            return GLOBAL.get(node.name.decode())
        found = LAYER.get(name, LAYER.get(f"{name} {self.api._lib.ggml_op_name(node.op).decode()}"))
        return None if found is None else f"model.layers.{layer}{found}"

    def _on_node(self, address: int, asking: bool, _: Any) -> bool:
        node = _Node.from_address(address)
        path = self._path(node)
        if path not in self.wanted or node.type != GGML_F32:
            return not asking
        if not asking:
            shape, strides = node.ne[2::-1], [step // 4 for step in node.nb[2::-1]]
            count = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
            flat = torch.frombuffer((ctypes.c_float * count).from_address(node.data), dtype=torch.float32)
            self._seen[str(path)] = flat.as_strided(shape, strides).clone()
        return True

    def _in_our_layout(self, path: str, values: Tensor) -> Tensor:
        if path.endswith(("q_proj", "k_proj", "q_rope", "k_rope")):
            # Where the file reorders a projection's rows, llama.cpp's channels are in that order too.
            transform = self.row(path.replace("_rope", "_proj") + ".weight").transform
            if isinstance(transform, ReorderedRows):
                values = values[..., transform.order(values.shape[-1])]
        return values if re.search(r"([qk]_(norm|rope)|probs)$", path) else values[0]


def run_live(path: Path, task: str, inputs: dict[str, Any], wanted: Collection[str]) -> dict[str, Tensor]:
    """llama.cpp's tensors for a golden's inputs, under the golden's keys."""
    if task == "speech":
        raise RefzooError(f"{path}: llama.cpp cannot run a speech model; compare a transcribe.cpp dump folder instead")
    passes: dict[str, tuple[list[int], int, list[int]]]
    if task == "decision":
        passes = {
            f"question.{n}." if n else "": (row["ids"], 0, row["option_rows"])
            for n, row in enumerate(inputs["questions"])
        }
    else:
        prompt = inputs["prompt_ids"]
        passes = {"": (prompt, 0, [])} | {
            f"step.{n}.": ([inputs["token_ids"][n]], len(prompt) + n, []) for n in range(inputs["steps"])
        }
    llama = LlamaCpp(path, max(len(ids) + start for ids, start, _ in passes.values()), wanted)
    require(llama.is_decision == (task == "decision"), f"{path}: this is not a {task} model, as the golden's is")
    with llama.running():
        return {
            prefix + name: values for prefix, given in passes.items() for name, values in llama.forward(*given).items()
        }
