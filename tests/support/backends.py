"""Ports for `refzoo.check` on other people's runtimes: transformers, ONNX Runtime and llama.cpp.

A port is `(model, input, output) -> exit status`. None of them uses refzoo's code.
Each runtime is imported where it is used, so that a test pays only for its own.
"""

import json
import logging
import tempfile
import warnings
from contextlib import ExitStack, closing
from functools import lru_cache, wraps
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch

DONE = 0
UNSUPPORTED = 77
EXPORTED_TYPES = ("llama", "mistral", "qwen2", "qwen3")
SWITCHING_ROPES = ("dynamic", "longrope")  # These branch on the length, and a trace keeps only one branch.


def keep_last(load):
    """Keeps the last model that `load` gave, unless its files were written again since."""
    cached = lru_cache(maxsize=1)(lambda path, _, *options: load(path, *options))

    @wraps(load)
    def loader(path, *options):
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        return cached(path, tuple(file.stat().st_mtime_ns for file in files), *options)

    return loader


def read_case(input):
    """The requests by the prefix of their keys, and whether they are one batch."""
    case = json.loads(input.read_text(encoding="utf-8"))
    requests = {f"request.{number}." if number else "": request for number, request in enumerate(case["requests"])}
    return requests, case.get("together", False)


def passes(request):
    """Each pass's prefix and ids: the prompt, and then one step at a time."""
    yield "", request["prompt_ids"]
    for step, token in enumerate(request["step_ids"]):
        yield f"step.{step}.", [token]


def save(output, key, values, dtype=np.float32):
    np.save(output / f"{key}.npy", np.asarray(values, dtype))


def block_keys(config):
    return [f"model.layers.{layer}" for layer in range(config.num_hidden_layers)]


def transformers_port(dtype=torch.float32):
    def port(model, input, output):
        if not model.is_dir():
            return UNSUPPORTED
        requests, together = read_case(input)
        for prefix, request in requests.items():
            if "text" in request or "messages" in request:
                save(output, f"{prefix}tokenized_ids", transformers_ids(load_tokenizer(model), request), np.int32)
        batches = [requests] if together else [{prefix: request} for prefix, request in requests.items()]
        for batch in batches:
            run_batch(load_transformers(model, dtype), batch, output)
        return DONE

    return port


@keep_last
def load_transformers(folder, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@keep_last
def load_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def transformers_ids(tokenizer, request):
    if "text" in request:
        return tokenizer.encode(request["text"])
    return tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_dict=False)


@torch.no_grad()
def run_batch(model, requests, output):
    seen = {}
    cache = None
    mask = torch.zeros(len(requests), 0, dtype=torch.long)
    with ExitStack() as hooks:
        # `output_hidden_states` will not do: its last entry is after the final norm.
        for key in [*block_keys(model.config), "lm_head"]:
            module = model.get_submodule(key)
            hooks.enter_context(module.register_forward_hook(lambda _, __, out, key=key: seen.update({key: out})))
        # A row that has ended is fed on, and nothing of it is saved.
        for one_pass in zip_longest(*map(passes, requests.values()), fillvalue=(None, [0])):
            rows = [ids for _, ids in one_pass]
            ids = left_padded(rows)
            mask = torch.cat([mask, left_padded([[1] * len(row) for row in rows])], dim=1)
            positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            cache = model(ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True).cache
            for row, (prefix, (step, own_ids)) in enumerate(zip(requests, one_pass, strict=True)):
                for key, values in seen.items() if step is not None else ():
                    save(output, prefix + step + key, values[row, -len(own_ids) :].float())


def left_padded(rows):
    width = max(map(len, rows))
    return torch.tensor([[0] * (width - len(row)) + row for row in rows])


def onnx_port(int8=False):
    """It has no tokenizer, and runs a batch's requests in turn."""

    def port(model, input, output):
        exported = load_onnx(model, int8) if model.is_dir() else None
        if exported is None:
            return UNSUPPORTED
        session, keys, empty_cache = exported
        requests, _ = read_case(input)
        for prefix, request in requests.items():
            cache = empty_cache
            for step, ids in passes(request):
                *tensors, cache = session.run(None, {"ids": np.array([ids], np.int64), "past": cache})
                for key, values in zip(keys, tensors, strict=True):
                    save(output, prefix + step + key, values[0])
        return DONE

    return port


class TracedCache:
    """All that attention asks of a cache. transformers' own would freeze its lengths in a trace."""

    def __init__(self, past):
        self.past = past  # [layers, keys and values, 1, heads, positions, head_dim]
        self.present = []

    def update(self, keys, values, layer, **_):
        both = torch.cat([self.past[layer], torch.stack([keys, values])], dim=-2)
        self.present.append(both)
        return both[0], both[1]


class Exportable(torch.nn.Module):
    """transformers' modules in turn, with a mask that is built from tensors so that its lengths stay dynamic."""

    def __init__(self, model):
        super().__init__()
        self.body = model.model
        self.head = model.lm_head

    def forward(self, ids, past):
        cache = TracedCache(past)
        start = past.shape[-2]
        key_positions = torch.arange(start + ids.shape[1])
        positions = key_positions[start:]
        distances = positions[:, None] - key_positions
        x = self.body.embed_tokens(ids)
        rotation = self.body.rotary_emb(x, positions[None])
        blocks = []
        for block in self.body.layers:
            # Qwen has a window for each layer, and Mistral one for all.
            window = getattr(block.self_attn, "sliding_window", getattr(self.body.config, "sliding_window", None))
            hidden = (distances < 0) | (distances >= window) if window else distances < 0
            mask = torch.where(hidden, -torch.inf, 0.0)
            x = block(x, attention_mask=mask, position_embeddings=rotation, cache=cache)
            blocks.append(x)
        return *blocks, self.head(self.body.norm(x)), torch.stack(cache.present)


@keep_last
def load_onnx(folder, int8):
    """The session, its outputs' keys and an empty cache. None if the model cannot be exported."""
    import onnxruntime
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder)
    if config.model_type not in EXPORTED_TYPES or config.rope_parameters["rope_type"] in SWITCHING_ROPES:
        return None
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    keys = [*block_keys(config), "lm_head"]
    head_dim = model.model.layers[0].self_attn.head_dim
    past = torch.zeros(config.num_hidden_layers, 2, 1, config.num_key_value_heads, 3, head_dim)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        path = Path(scratch) / "model.onnx"
        torch.onnx.export(
            Exportable(model).eval(),
            (torch.zeros(1, 2, dtype=torch.long), past),
            path,
            input_names=["ids", "past"],
            output_names=[*keys, "present"],
            dynamic_axes={"ids": {1: "new"}, "past": {4: "cached"}},
            dynamo=False,  # The newer exporter needs onnxscript.
        )
        session = onnxruntime.InferenceSession(quantized(path) if int8 else path, options)
    return session, keys, past[..., :0, :].numpy()


def quantized(path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    target = path.with_name("int8.onnx")
    quantize_dynamic(path, target, per_channel=True, weight_type=QuantType.QInt8)
    return target


def llama_cpp_port(model, input, output):
    """It runs a batch's requests in turn."""
    # The class `Llama` overrides llama.cpp's defaults, and loads the model again for each size of context.
    from llama_cpp import _internals, llama_context_default_params

    if model.is_dir():
        return UNSUPPORTED
    loaded = load_llama_cpp(model)
    requests, _ = read_case(input)
    length = max(len(request["prompt_ids"]) + len(request["step_ids"]) for request in requests.values())
    options = llama_context_default_params()
    options.n_ctx = options.n_batch = length
    options.n_threads = options.n_threads_batch = 1
    with (
        closing(_internals.LlamaContext(model=loaded, params=options)) as context,
        closing(_internals.LlamaBatch(n_tokens=length, embd=0, n_seq_max=1)) as batch,
    ):
        for prefix, request in requests.items():
            if (own_ids := llama_cpp_ids(loaded, request)) is not None:
                save(output, f"{prefix}tokenized_ids", own_ids, np.int32)
            context.kv_cache_clear()
            start = 0
            for step, ids in passes(request):
                batch.set_batch(ids, n_past=start, logits_all=True)
                context.decode(batch)
                logits = np.ctypeslib.as_array(context.get_logits(), (len(ids), loaded.n_vocab()))
                save(output, f"{prefix}{step}lm_head", logits)
                start += len(ids)
    return DONE


@keep_last
def load_llama_cpp(path):
    from llama_cpp import _internals, llama_backend_init, llama_model_default_params

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_backend_init()
    options = llama_model_default_params()
    options.n_gpu_layers = 0
    return _internals.LlamaModel(path_model=str(path), params=options)


def llama_cpp_ids(model, request):
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    if "text" in request:
        return model.tokenize(request["text"].encode(), add_bos=True, special=True)
    template = model.metadata().get("tokenizer.chat_template") if "messages" in request else None
    if template is None:
        return None
    end, start = (model.token_get_text(token) if token >= 0 else "" for token in (model.token_eos(), model.token_bos()))
    text = Jinja2ChatFormatter(template, eos_token=end, bos_token=start)(messages=request["messages"]).prompt
    # A template writes its own start token.
    return model.tokenize(text.encode(), add_bos=False, special=True)
