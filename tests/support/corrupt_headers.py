"""Corrupts and cuts headers under a memory cap. Any outcome but a load or a RefzooError ends it with a traceback.

Run it with a number of trials, to see the slowest refusal.
"""

import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil

import refzoo
from refzoo.loaders.containers.sources import open_source


def corrupt(data, header, random):
    data, at = bytearray(data), random.randrange(random.choice([32, min(1500, header), header]))
    at = random.choice([at, header - 1 - at])
    kind = random.randrange(5)
    if kind == 0:
        return data[: random.choice([at, random.randrange(len(data))])]
    if kind == 1:
        data[at : at + 8] = random.choice([0, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]).to_bytes(8, "little")
    elif kind == 2:
        data[at] ^= 1 << random.randrange(8)
    else:
        data[at] = random.choice(b'0123456789-e.[]{}",' if kind == 3 else bytes(range(16)))
    return data


def main(trials):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        files = [
            refzoo.tiny(name, root / f"{name}.gguf", quant="q4_0") for name in ("llama", "decision2", "cohere_asr")
        ]
        files.append(refzoo.tiny("qwen3", root / "folder", quant="bf16") / "model.safetensors")
        refzoo.load(files[0])
        cap = psutil.Process().memory_info().vms + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        seeded, refusals = random.Random(0), []
        for file in files:
            whole, header = file.read_bytes(), min(tensor.offset for tensor in open_source(file).tensors().values())
            for _ in range(trials):
                file.write_bytes(corrupt(whole, header, seeded))
                for action in (refzoo.load, refzoo.inspect):
                    start = time.perf_counter()
                    try:
                        action(file)
                    except refzoo.RefzooError:
                        refusals.append(time.perf_counter() - start)
    assert len(refusals) > trials
    print(f"{len(refusals)} of {8 * trials} refused; the slowest took {max(refusals):.3f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 150)
