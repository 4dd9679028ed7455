"""What `gpu.py` measures: decoding, a long prompt and LoRA, each beside transformers in the same run."""

import gc
import statistics
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import peft
import torch
from transformers import AutoModelForCausalLM, StaticCache

import files
import refzoo
from drawn_files import SPREAD, write_random_q4_k_m
from experts_file import QWEN3_30B
from peers import MOST_TOKENS, Ours, Transformers
from refzoo.loaders.weights import skeleton
from refzoo.models import DecoderConfig, Qwen3Config
from refzoo.models.qwen3_5 import Qwen3_5Config
from refzoo.models.qwen3_moe import Qwen3MoeConfig
from refzoo.tiny_models import tiny_model
from timing import interleaved

PROMPT_TOKENS = 16
RANK = 16
QWEN_8B = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "num_attention_heads": 32}
CONFIGS = {
    "0.6B": Qwen3Config(**files.QWEN, tie_word_embeddings=True),
    "8B": Qwen3Config(**files.QWEN | QWEN_8B),
    "Qwen3.5": Qwen3_5Config(**files.QWEN3_5, tie_word_embeddings=True),
    "eight layers of 30B-A3B": Qwen3MoeConfig(**QWEN3_30B, num_hidden_layers=8),
}


class Row(NamedTuple):
    work: str
    measured: str
    target: str
    is_met: bool


def speed_row(work, tokens, our_seconds, their_seconds, floor):
    ours, theirs = (tokens / statistics.median(seconds) for seconds in (our_seconds, their_seconds))
    measured = f"{ours:.1f} against {theirs:.1f} tokens/s: {ours / theirs:.2f} times"
    return Row(work, measured, f"{floor} times or more", ours / theirs >= floor)


def with_peak(run):
    """What `run` gives, and the most that was on the GPU meanwhile, in GB."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return run(), torch.cuda.max_memory_allocated() / 1e9


class CompiledTransformers:
    """A bare loop over its static cache, with the step compiled into a CUDA graph as its `generate` does."""

    def __init__(self, model):
        self.model = model
        self.step = torch.compile(model.__call__, mode="reduce-overhead", dynamic=False)

    @torch.inference_mode()
    def start(self, ids):
        self.cache = StaticCache(self.model.config, ids.shape[1] + MOST_TOKENS)
        self.ids = self.model(ids.to(self.model.device), cache=self.cache).logits[:, -1:].argmax(-1)

    @torch.inference_mode()
    def decode(self, steps):
        for _ in range(steps):
            self.ids = self.step(self.ids, cache=self.cache).logits.argmax(-1)
        self.ids.tolist()  # This waits for the GPU to finish.


class _Measured(Exception):
    """Ends a training before its export, which is not what is measured."""


@dataclass
class Benchmark:
    """With random weights, in bfloat16 unless a row says otherwise."""

    scratch: Path
    device: str = "cuda"
    configs: dict[str, DecoderConfig] = field(default_factory=CONFIGS.copy)
    steps: int = 64  # in a round; eight of them are launched at once, so this is a multiple of eight
    rounds: int = 5
    long_tokens: int = 8192

    def parts(self):
        return [
            self.graph,
            partial(self.compiled, "0.6B", against_compiled=True),
            partial(self.compiled, "8B", against_compiled=True),
            partial(self.compiled, "Qwen3.5", against_compiled=False),
            partial(self.compiled, "eight layers of 30B-A3B", against_compiled=False),
            self.prompt,
            self.lora_in_bfloat16,
            self.lora_in_float32,
        ]

    @torch.no_grad()
    def folder(self, name):
        """The weights are drawn on the GPU, and never held in float32."""
        path = self.scratch / name
        if not path.exists():
            config = self.configs[name]
            module = skeleton(config).bfloat16().to_empty(device=self.device)
            if config.tie_word_embeddings:
                module.lm_head.weight = module.model.embed_tokens.weight
            for weight in module.parameters():
                weight.normal_(0 if weight.ndim > 1 else 1, SPREAD)
            refzoo.LanguageModel(module, tiny_model("qwen3").tokenizer).save(path, "bf16")
        return path

    def ours(self, source, **options):
        return Ours(refzoo.load(source, self.device, "bfloat16", **options))

    def theirs(self, name):
        return AutoModelForCausalLM.from_pretrained(self.folder(name), dtype=torch.bfloat16).to(self.device)

    def decoding_seconds(self, *engines):
        with warnings.catch_warnings():
            # A path that falls back would be timed under another's name.
            warnings.filterwarnings("error", "cuda_graph falls back|the Triton kernel")
            for engine in engines:
                engine.start(torch.arange(PROMPT_TOKENS)[None])
            return interleaved({engine: partial(engine.decode, self.steps) for engine in engines}, self.rounds).values()

    def graph(self):
        folder = self.folder("0.6B")
        quantised = self.scratch / "model.gguf"
        write_random_q4_k_m(quantised, refzoo.load_config(folder), refzoo.load_tokenizer(folder))
        dense, packed, theirs = self.decoding_seconds(
            self.ours(folder, cuda_graph=True),
            self.ours(quantised, packed=True, cuda_graph=True),
            Transformers(self.theirs("0.6B")),
        )
        yield speed_row("Graph decode, 0.6B, against transformers' eager decode", self.steps, dense, theirs, 4)
        yield speed_row("Graph decode of packed Q4_K_M, 0.6B, against dense", self.steps, packed, dense, 0.8)

    def compiled(self, name, against_compiled):
        torch.compiler.reset()  # Otherwise an earlier model's sizes would make this one's dynamic.
        ours = self.ours(self.folder(name), cuda_graph=True, compile=True)
        if against_compiled:
            peer, how, floor = CompiledTransformers, "compiled static cache", 1.0
        else:
            peer, how, floor = Transformers, "eager decode", 4
        seconds = self.decoding_seconds(ours, peer(self.theirs(name)))
        yield speed_row(f"Compiled graph decode, {name}, against transformers' {how}", self.steps, *seconds, floor)

    def long_row(self, name):
        return torch.randint(self.configs[name].vocab_size, (1, self.long_tokens)).to(self.device)

    def prompt(self):
        engines = self.ours(self.folder("0.6B")), Transformers(self.theirs("0.6B"))
        ids = self.long_row("0.6B")
        seconds = interleaved({engine: partial(engine.start, ids) for engine in engines}, self.rounds)
        work = f"A prompt of {self.long_tokens:,} tokens, 0.6B, against transformers"
        yield speed_row(work, self.long_tokens, *seconds.values(), 0.9)

    def our_lora_seconds(self, name, dtype):
        """Of each step after the first. Only the text's last window is short, which the median passes over."""
        ends = []

        def note(line):
            ends.append(time.perf_counter())
            if len(ends) > self.rounds:
                raise _Measured

        rows = [{"text": "7" * self.long_tokens * (self.rounds + 1)}]  # A digit is a token.
        settings = {"batch_size": 1, "window": self.long_tokens, "gradient_checkpointing": True, "rank": RANK}
        output = self.scratch / f"tuned-{dtype}"
        with suppress(_Measured):
            refzoo.finetune(self.folder(name), rows, output, device=self.device, dtype=dtype, callback=note, **settings)
        return [end - start for start, end in pairwise(ends)]

    def their_lora_seconds(self, name):
        model = self.theirs(name)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights)
        ids = self.long_row(name)

        def step():
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()  # This waits for the GPU to finish.

        return interleaved({"peft": step}, self.rounds)["peft"]

    def lora_in_bfloat16(self):
        self.folder("8B")  # Making it is no part of either peak.
        ours, our_peak = with_peak(partial(self.our_lora_seconds, "8B", "bfloat16"))
        theirs, their_peak = with_peak(partial(self.their_lora_seconds, "8B"))
        work = f"LoRA on {self.long_tokens:,} tokens, 8B, with gradient checkpointing, against transformers with peft"
        yield speed_row(work, self.long_tokens, ours, theirs, 1.0)
        share = our_peak / their_peak
        measured = f"{our_peak:.1f} against {their_peak:.1f} GB: {share:.2f} times"
        yield Row("Its peak memory", measured, "0.8 times or less", share <= 0.8)

    def lora_in_float32(self):
        _, peak = with_peak(partial(self.our_lora_seconds, "0.6B", "float32"))
        work = f"LoRA on {self.long_tokens:,} tokens, 0.6B, in float32 with gradient checkpointing"
        yield Row(work, f"{peak:.1f} GB at the peak", "24 GB or less", peak <= 24)
