"""What `gpu.py` measures: decoding as a graph, dense and packed, and the memory of LoRA on a long row."""

import gc
import statistics
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

import files
import refzoo
from drawn_files import write_random_q4_k_m
from peers import Ours, Transformers
from refzoo.tiny_models import tiny_model
from timing import interleaved

PROMPT_TOKENS = 16
TRAINED_STEPS = 2  # Only the text's last window is short, so one of these steps has a whole one.


class Row(NamedTuple):
    work: str
    measured: str
    target: str
    is_met: bool


class _Measured(Exception):
    """Ends a training before its export, which is not what is measured."""


@dataclass
class Benchmark:
    """By default at Qwen3-0.6B's dimensions, with random weights."""

    scratch: Path
    device: str = "cuda"
    sizes: dict[str, int] = field(default_factory=files.QWEN.copy)
    steps: int = 64  # in a round; eight of them are launched at once, so this is a multiple of eight
    rounds: int = 5
    trained_tokens: int = 8192

    @cached_property
    def folder(self):
        return tiny_model("qwen3", **self.sizes, tie_word_embeddings=True).save(self.scratch / "model", "bf16")

    def decoding(self):

        quantised = self.scratch / "model.gguf"
        write_random_q4_k_m(quantised, refzoo.load_config(self.folder), refzoo.load_tokenizer(self.folder))
        load = partial(refzoo.load, device=self.device, dtype="bfloat16")
        theirs = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.bfloat16)
        engines = {
            "graph": Ours(load(self.folder, cuda_graph=True)),
            "packed": Ours(load(quantised, packed=True, cuda_graph=True)),
            "transformers": Transformers(theirs.to(self.device)),
        }
        with warnings.catch_warnings():
            # A path that gives way would be timed under another's name.
            warnings.filterwarnings("error", "cuda_graph gives way|the Triton kernel")
            for engine in engines.values():
                engine.start(torch.arange(PROMPT_TOKENS)[None])
            runs = {name: partial(engine.decode, self.steps) for name, engine in engines.items()}
            seconds = interleaved(runs, self.rounds)
        speeds = {name: self.steps / statistics.median(times) for name, times in seconds.items()}

        def row(work, ours, peer, floor):
            ratio = speeds[ours] / speeds[peer]
            measured = f"{speeds[ours]:.1f} against {speeds[peer]:.1f} tokens/s: {ratio:.2f} times"
            return Row(work, measured, f"{floor} times or more", ratio >= floor)

        yield row("Graph decode in bfloat16, against transformers' eager decode", "graph", "transformers", 4)
        yield row("Graph decode of packed Q4_K_M, against dense bfloat16", "packed", "graph", 0.8)

    def training(self):
        def stop(line):
            if line["step"] == TRAINED_STEPS:
                raise _Measured

        rows = [{"text": "0123456789" * (self.trained_tokens // 4)}]  # A digit is a token.
        settings = {"batch_size": 1, "window": self.trained_tokens, "gradient_checkpointing": True, "callback": stop}
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        with suppress(_Measured):
            refzoo.finetune(self.folder, rows, self.scratch / "tuned", device=self.device, **settings)
        peak = torch.cuda.max_memory_allocated() / 1e9
        work = f"LoRA on {self.trained_tokens:,} tokens, in float32 with gradient checkpointing"
        yield Row(work, f"{peak:.1f} GB at the peak", "24 GB or less", peak <= 24)
