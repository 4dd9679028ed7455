"""Measures refzoo beside transformers, sentence-transformers, llama.cpp and transcribe.cpp.

All have equal threads. Prints Markdown.
"""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

from exploring_parts import patching
from length import length
from memory_parts import load, lora_memory, lora_speed, scaling, sharding
from speech_parts import speech, speech_decoder
from text_parts import decisions, dense, embedding, experts, packed, prefill, qwen3_5, training

PARTS = {
    part.__name__: part
    for part in (
        dense,
        packed,
        prefill,
        decisions,
        qwen3_5,
        experts,
        embedding,
        speech,
        speech_decoder,
        training,
        lora_memory,
        lora_speed,
        sharding,
        load,
        scaling,
        length,
        patching,
    )
}


def run_part(name):
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    PARTS[name]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"by default all of {', '.join(PARTS)}")
    chosen = parser.parse_args().parts
    unknown = set(chosen) - set(PARTS)
    if unknown:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print(f"{torch.get_num_threads()} threads\n")
    print("| Work | Ours | Peer | Ratio (range) | Of bandwidth |\n|---|---|---|---|---|", flush=True)
    # A process for each part, so that its models and its peers' threads are gone before the next.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in chosen:
            pool.submit(run_part, name).result()
