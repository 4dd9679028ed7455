"""Measures how much of SmolLM2's training survives four bits. The files are kept in .benchmarks/four-bits.

lora       LoRA from a quantised file to the same type, beside its float32 export
distil     self-distillation, beside llama-quantize with and without an importance matrix
decisions  a BANKING77 decision model in Q4_K_M, beside float32
"""

import argparse
import subprocess
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import refzoo
from banking77 import rows

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / ".benchmarks/four-bits"
TOOLS = ROOT / ".oracles/tools/bin"  # `make .oracles/tools` installs them.
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512
SAMPLES = 512
SAMPLE_TOKENS = 256


def llama_cpp(tool, *arguments):
    subprocess.run([TOOLS / tool, *map(str, arguments)], check=True, capture_output=True)


def unquantised():
    path = FOLDER / "f32.gguf"
    return path if path.exists() else refzoo.load(SMOL).save(path)


def quantised(kind, *options, name=""):
    path = FOLDER / f"{kind}{name}.gguf"
    if not path.exists():
        llama_cpp("llama-quantize", *options, unquantised(), path, kind)
    return path


def messages(split):
    return [{"text": row["text"]} for row in rows(split, "classification")]


def lora(kind):
    base = quantised(kind)
    before = refzoo.evaluate(base, messages("test")).loss
    gains = {}
    for quant in ("f32", kind):
        run = refzoo.finetune(base, messages("train"), FOLDER / f"lora-{kind}-{quant}.gguf", quant=quant)
        gains[quant] = before - refzoo.evaluate(run.output, messages("test")).loss
    golden = refzoo.golden(run.output, FOLDER / "golden.safetensors", prompt="My card has not arrived", steps=2)
    in_llama_cpp = refzoo.compare(golden, run.output)
    print(f"{kind}: the held-out loss of {before:.3f} falls by {gains['f32']:.3f} in float32, and by {gains[kind]:.3f}")
    print(f"  kept: {gains[kind] / gains['f32']:.1%}; llama.cpp {'passes' if in_llama_cpp.passed else 'FAILS'}")


def text_file(name, text):
    path = FOLDER / f"{name}.txt"
    path.write_text(text)
    return path


def own_samples():
    """Text that the model writes itself, which is more varied than most files."""
    path = FOLDER / "samples.txt"
    if not path.exists():
        start = time.perf_counter()
        model = refzoo.load(unquantised(), dtype="bfloat16")
        samples = model.generate("The", SAMPLE_TOKENS, samples=SAMPLES, temperature=1.0, seed=0, batch_size=128)
        path.write_text("\n\n".join(f"The{sample.text}" for sample in samples))
        print(f"sampling took {time.perf_counter() - start:.0f} s")
    return path


def distil(kind, steps, mixed_precision):
    """It trains on the model's own samples, and measures on three other kinds of text."""
    manual = "\n".join(dict.fromkeys("\n".join(topics.values()).splitlines()))  # Some topics repeat others.
    train = own_samples()
    tests = {
        "manual": text_file("manual", manual[-20_000:-12_000]),
        "messages": text_file("messages", "\n".join(row["text"] for row in messages("test"))),
        "licence": text_file("licence", (ROOT / "LICENSE").read_text()),
    }
    importances = FOLDER / "imatrix.gguf"
    if not importances.exists():
        llama_cpp("llama-imatrix", "-m", unquantised(), "-f", train, "-o", importances, "--chunks", 32, "--no-ppl")
    model = refzoo.load(unquantised())
    start = time.perf_counter()
    settings = {"quant": kind, "teacher": model, "window": WINDOW, "batch_size": 1, "max_steps": steps}
    run = refzoo.finetune(
        model, train, FOLDER / f"distilled-{kind}.gguf", "full", mixed_precision=mixed_precision, **settings
    )
    print(f"{kind}: {run.steps} steps at a rate of {run.recipe['lr']} took {time.perf_counter() - start:.0f} s")
    files = {
        "llama-quantize": quantised(kind),
        "with an importance matrix": quantised(kind, "--imatrix", importances, name="-imatrix"),
        "distilled": run.output,
    }
    for name, file in files.items():
        other = refzoo.load(file)
        found = [f"{test} {refzoo.drift(model, other, text, window=WINDOW).kl:.3f}" for test, text in tests.items()]
        print(f"  KL, {name}: {', '.join(found)}", flush=True)


def decisions(kinds):
    for quant in kinds:
        output = FOLDER / f"decisions-{quant}.gguf"
        refzoo.finetune(SMOL, rows("train", "decision"), output, task="decision", quant=quant)
        print(f"{quant}: accuracy {refzoo.evaluate(output, rows('test', 'decision')).accuracy:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["lora", "distil", "decisions"])
    parser.add_argument("kinds", nargs="*", help="by default, those that the manual reports")
    parser.add_argument("--steps", type=int, default=200, help="of distillation")
    parser.add_argument("--mixed-precision", help="of distillation; bf16 is faster on a CPU that has it")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    FOLDER.mkdir(parents=True, exist_ok=True)
    if arguments.part == "decisions":
        decisions(arguments.kinds or ["f32", "q4_k_m"])
    for kind in arguments.kinds or ["q4_0", "q4_k_m"]:
        if arguments.part == "lora":
            lora(kind)
        elif arguments.part == "distil":
            distil(kind, arguments.steps, arguments.mixed_precision)
