"""Measures refzoo beside transformers, llama.cpp and transcribe.cpp, with equal threads. Prints Markdown."""

import argparse
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import gguf
import torch
import transformers
from transformers import AutoModelForCausalLM, CohereAsrForConditionalGeneration

import files
import refzoo
from length import length
from memory import measure
from peers import LlamaCpp, Ours, Transformers, our_engines
from refzoo.decision.branches import option_logits
from refzoo.decision.questions import Row
from refzoo.loaders.containers.sources import open_source
from refzoo.models import CohereAsrConfig, ConformerConfig
from refzoo.tiny_models import tiny_model
from refzoo.training.new_heads import with_decision_head
from timing import interleaved, read_memory, report

STEPS = 16
JFK = Path(__file__).parent.parent / "tests/data/jfk.wav"


def prompt(tokens, batch=1):
    return torch.randint(300, 40_000, (batch, tokens), generator=torch.Generator().manual_seed(0))


def their_model(source, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype)


def decode(title, engines, nbytes, shapes=((1, 16), (8, 16), (1, 2000))):
    for batch, context in shapes:
        for engine in engines.values():
            engine.start(prompt(context, batch))
        runs = {name: partial(engine.decode, STEPS) for name, engine in engines.items()}
        seconds = interleaved(runs | {"memory": read_memory})
        *ours, peer = engines
        work = f"Decode, {title}, batch {batch}, context {context}"
        for name in ours:
            report(work, seconds, name, peer, batch * STEPS, nbytes=STEPS * nbytes)


def dense():
    for title, source in (("SmolLM2 float32", files.SMOL), ("float32", files.qwen())):
        model = refzoo.load(source)
        engines = our_engines(model) | {"transformers": Transformers(their_model(source))}
        decode(title, engines, sum(weight.nbytes for weight in model.module.parameters()))


def packed():
    for kind in ("Q8_0", "Q4_K_M"):
        path = files.qwen(kind)
        engines = {"refzoo": Ours(refzoo.load(path, packed=True)), "llama.cpp": LlamaCpp(path)}
        decode(kind, engines, path.stat().st_size)
        engines["llama.cpp"].close()


def prefill():
    engines = {"dense": Ours(refzoo.load(files.qwen())), "transformers": Transformers(their_model(files.qwen()))}
    for kind in ("Q8_0", "Q4_K_M"):
        engines |= {
            kind: Ours(refzoo.load(files.qwen(kind), packed=True)),
            f"llama.cpp {kind}": LlamaCpp(files.qwen(kind)),
        }
    seconds = interleaved({name: partial(engine.start, prompt(256)) for name, engine in engines.items()})
    pairs = [("dense", "transformers")]
    for kind in ("Q8_0", "Q4_K_M"):
        pairs += [(kind, "dense"), (kind, f"llama.cpp {kind}")]
    for ours, peer in pairs:
        report("Prefill of 256 tokens", seconds, ours, peer, 256)


def decisions():
    eight_questions("8 questions on a state of 1,000 tokens", refzoo.load(files.qwen()), their_model(files.qwen()))


def qwen3_5():
    model = refzoo.load(files.qwen3_5())
    theirs = their_model(files.qwen3_5())
    engines = {"default": Ours(model), "transformers": Transformers(theirs)}
    seconds = interleaved({name: partial(engine.start, prompt(256)) for name, engine in engines.items()})
    report("Qwen3.5, prefill of 256 tokens", seconds, "default", "transformers", 256)
    nbytes = sum(weight.nbytes for weight in model.module.parameters())
    decode("Qwen3.5 float32", engines, nbytes, shapes=((1, 16), (8, 16)))
    eight_questions("Qwen3.5, 8 questions on a state of 1,000 tokens", model, theirs)


def eight_questions(work, model, theirs):
    """Each question has 60 tokens of its own."""
    module = with_decision_head(model).module
    rows = [Row(prompt(1000)[0].tolist() + question.tolist(), [1020, 1032, 1044]) for question in prompt(60, 8)]

    @torch.inference_mode()
    def separately():
        for row in rows:
            states = theirs.model(torch.tensor([row.ids]), use_cache=False).last_hidden_state
            module.head(states[:, row.option_rows], states[:, -1])

    seconds = interleaved(
        {"refzoo": lambda: option_logits(module, [rows]), "transformers": separately}, 2, warm_up=False
    )
    report(work, seconds, "refzoo", "transformers")


def speech():
    import transcribe_cpp

    os.environ["TRANSCRIBE_NO_REPETITION_GUARD"] = "1"
    samples = refzoo.read_audio(JFK)
    ours = refzoo.load(files.cohere(), packed=True)
    session = transcribe_cpp.Model(str(files.cohere())).session(n_threads=torch.get_num_threads())

    def theirs():
        with suppress(transcribe_cpp.OutputTruncated):  # It reports the token limit as an error.
            session.run(samples)

    seconds = interleaved({"refzoo": lambda: ours.transcribe(samples), "transcribe.cpp": theirs}, 3)
    report(f"Cohere Q8_0, 11 s of audio, {files.SPEECH_TOKENS} tokens", seconds, "refzoo", "transcribe.cpp")


def speech_decoder():
    """The real decoder, over 11 s of states from an encoder of one layer."""
    config = CohereAsrConfig(encoder=replace(ConformerConfig(), num_hidden_layers=1))
    with tempfile.TemporaryDirectory() as scratch:
        model = refzoo.load(tiny_model("cohere_asr", **vars(config)).save(scratch))
        theirs = CohereAsrForConditionalGeneration.from_pretrained(scratch)
    ours = our_engines(model)
    peer = Transformers(theirs, "decoder_input_ids")
    ids = torch.tensor([model.prompt_ids()])
    samples = torch.from_numpy(refzoo.read_audio(JFK))[None]
    with torch.inference_mode():
        for engine in ours.values():
            engine.start(ids, memory=model.module.encode(samples))
        peer.start(ids, encoder_outputs=theirs.model.encoder(model.module.front_end(samples)))
    engines = ours | {"transformers": peer}
    seconds = interleaved({name: partial(engine.decode, STEPS) for name, engine in engines.items()})
    for name in ours:
        report("Cohere decoder step, float32", seconds, name, "transformers", STEPS)


def training():
    ours = refzoo.load(files.SMOL).module.train()
    theirs = their_model(files.SMOL).train()
    ids = prompt(128, 2)
    losses = {
        "refzoo": lambda: refzoo.next_token_loss(ours(ids), ids),
        "transformers": lambda: theirs(ids, labels=ids).loss,
    }

    def step(loss, optimizer):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    optimizers = [torch.optim.AdamW(module.parameters(), 1e-5) for module in (ours, theirs)]
    seconds = interleaved(
        {name: partial(step, losses[name], held) for name, held in zip(losses, optimizers, strict=True)}, 3
    )
    report("Full training step, SmolLM2, 2 × 128 tokens", seconds, "refzoo", "transformers")


def cuda():
    if not torch.cuda.is_available():
        return
    engines = {
        "graph": Ours(refzoo.load(files.qwen(), "cuda", "bf16", cuda_graph=True)),
        "eager": Ours(refzoo.load(files.qwen(), "cuda", "bf16")),
        "transformers": Transformers(their_model(files.qwen(), torch.bfloat16).cuda()),
    }
    decode("bfloat16 on CUDA", engines, nbytes=0, shapes=[(1, 16)])


def load():
    path = files.qwen("Q4_K_M")
    jobs = {
        "dense": ("refzoo_load", False),
        "packed": ("refzoo_load", True),
        "transformers": ("transformers_load",),
        "llama.cpp": ("llama_cpp_load",),
    }
    rounds = [{name: measure(job, path, *more) for name, (job, *more) in jobs.items()} for _ in range(2)]
    seconds = {name: [results[name][0]["seconds"] for results in rounds] for name in jobs}
    report("Load Q4_K_M", seconds, "dense", "transformers")
    report("Load Q4_K_M", seconds, "packed", "llama.cpp")
    headers = interleaved(
        {"refzoo": lambda: open_source(path), "GGUFReader": lambda: gguf.GGUFReader(path)}, 2, warm_up=False
    )
    report("Read its header", headers, "refzoo", "GGUFReader")

    print("\n| Peak memory added | By the load | With a first generation | Of |\n|---|---|---|---|")
    for name, stages in rounds[-1].items():
        if name in ("dense", "transformers"):
            report_peaks(f"{name}, Q4_K_M", stages, "the float32 weights", refzoo.inspect(path).memory["float32"])
        else:
            report_peaks(f"{name}, Q4_K_M", stages, "the file", path.stat().st_size)
    other = files.qwen("Q8_0")
    report_peaks("packed, Q8_0", measure("refzoo_load", other, True), "the file", other.stat().st_size)


def report_peaks(name, stages, base, base_bytes):
    loading, *generating = [
        f"{stage['bytes'] / 1e6:,.0f} MB, {stage['bytes'] / base_bytes:.2f} times" for stage in stages
    ]
    print(f"| {name} | {loading} | {''.join(generating)} | {base} |")


def scaling():
    print("\n| Ten times the work, on a tiny model | Time | Peak memory added |\n|---|---|---|")
    for kind, size, unit in (
        ("audio", 30, "minutes of audio"),
        ("requests", 300, "requests"),
        ("prompts", 300, "prompts"),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            rounds = [[measure(kind, count, scratch)[0] for count in (size, 10 * size)] for _ in range(3)]
        ratio = median(large["seconds"] / small["seconds"] for small, large in rounds)
        peaks = (median(run["bytes"] for run in runs) / 1e6 for runs in zip(*rounds, strict=True))
        memory = ", then ".join(f"{peak:.0f} MB" for peak in peaks)
        print(f"| {size} to {10 * size:,} {unit} | {ratio:.1f} times | {memory} |")


PARTS = {
    part.__name__: part
    for part in (
        dense,
        packed,
        prefill,
        decisions,
        qwen3_5,
        speech,
        speech_decoder,
        training,
        cuda,
        load,
        scaling,
        length,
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
