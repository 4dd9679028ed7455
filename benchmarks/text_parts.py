"""The parts that time text models: decoding, prefill, decisions, embedding and training."""

import random
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import files
import refzoo
from experts_file import experts_file
from llama_peer import LlamaCpp
from memory import measure
from peers import Ours, Transformers, our_engines
from refzoo.decision.branches import option_logits
from refzoo.decision.questions import Row
from refzoo.tasks.registry import with_decision_head
from timing import interleaved, read_memory, report

STEPS = 16
TEXTS = 256
SHAPES = ((1, 16), (8, 16), (1, 2000))  # Each is a batch and a context.


def prompt(tokens, batch=1):
    return torch.randint(300, 40_000, (batch, tokens), generator=torch.Generator().manual_seed(0))


def their_model(source, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype)


def decode(title, engines, nbytes, shapes=SHAPES):
    """A step reads `nbytes` of weights. The last engine is the peer."""
    *ours, peer = engines
    for batch, context in shapes:
        for engine in engines.values():
            engine.start(prompt(context, batch))
        read = nbytes and nbytes + engines[ours[0]].cache_bytes()
        runs = {name: partial(engine.decode, STEPS) for name, engine in engines.items()}
        seconds = interleaved(runs | {"memory": read_memory})
        work = f"Decode, {title}, batch {batch}, context {context}"
        for name in ours:
            report(work, seconds, name, peer, batch * STEPS, nbytes=STEPS * read)


def dense():
    for title, source in (("SmolLM2 float32", files.SMOL), ("float32", files.qwen())):
        model = refzoo.load(source)
        engines = our_engines(model) | {"transformers": Transformers(their_model(source))}
        decode(title, engines, sum(weight.nbytes for weight in model.module.parameters()))


def packed():
    paths = {kind: files.qwen(kind) for kind in ("Q8_0", "Q4_K_M", "IQ4_XS")}
    paths |= {f"Qwen3.5 {kind}": files.qwen3_5(kind) for kind in ("Q8_0", "Q4_K_M")}
    for title, path in paths.items():
        engines = {"packed": Ours(refzoo.load(path, packed=True)), "llama.cpp": LlamaCpp(path)}
        decode(title, engines, path.stat().st_size, SHAPES if title in ("Q8_0", "Q4_K_M") else SHAPES[:1])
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
    engines = {"default": Ours(model), "fused": our_engines(model)["fused"], "transformers": Transformers(theirs)}
    seconds = interleaved({name: partial(engines[name].start, prompt(256)) for name in ("default", "transformers")})
    report("Qwen3.5, prefill of 256 tokens", seconds, "default", "transformers", 256)
    nbytes = sum(weight.nbytes for weight in model.module.parameters())
    decode("Qwen3.5 float32", engines, nbytes, SHAPES[:2])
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


def experts():
    """Four layers of Qwen3-30B-A3B in Q4_K_M."""
    path = experts_file()
    size = path.stat().st_size
    added = measure("refzoo_load", path, "packed")[0]["bytes"]
    figures = f"refzoo {added / 1e6:,.0f} MB | the file {size / 1e6:,.0f} MB | {added / size:.2f} times the file"
    print(f"| Experts, peak memory added by a packed load | {figures} |  |", flush=True)

    model = refzoo.load(path, packed=True)
    require_spread(model)
    engines = {"packed": Ours(model), "llama.cpp": LlamaCpp(path)}
    decode("experts in Q4_K_M", engines, nbytes=0, shapes=SHAPES[:2])
    engines["llama.cpp"].close()


def require_spread(model):
    """If the tokens kept to a few experts, those would stay in the processor's cache and flatter both programs."""
    ids = model.generate(prompt(16)[0].tolist(), 4 * STEPS).token_ids
    with refzoo.capture(model.module, "model.layers.*.mlp.chosen") as chosen:
        model.logits(ids)
    for path, (experts,) in chosen.items():
        count = len(experts.unique())
        assert count > 0.75 * model.config.num_experts, f"{path}: the tokens chose only {count} experts"


def embedding():
    """Each side has its default batch size."""
    from sentence_transformers import SentenceTransformer

    ours = refzoo.load(files.embedder())
    theirs = SentenceTransformer(str(files.embedder()), device="cpu", model_kwargs={"dtype": torch.float32})
    texts = short_texts(TEXTS)
    runs = {"refzoo": ours.embed, "sentence-transformers": partial(theirs.encode, convert_to_tensor=True)}
    # This warms both up, and shows that they do the same work.
    torch.testing.assert_close(*(run(texts[:4]) for run in runs.values()), atol=1e-4, rtol=0)
    seconds = interleaved({name: partial(run, texts) for name, run in runs.items()}, 2, warm_up=False)
    lengths = [len(ours.input_ids(text)) for text in texts]
    work = f"Embedding {TEXTS} texts of {min(lengths)} to {max(lengths)} tokens, float32"
    report(work, seconds, "refzoo", "sentence-transformers", TEXTS, "texts")


def short_texts(count):
    """Made-up words. The benchmark's tokenizer cuts them into about a token a letter."""
    seeded = random.Random(0)

    def word():
        return "".join(seeded.choices("etaoinshrdlu", k=seeded.randint(2, 5)))

    return [" ".join(word() for _ in range(seeded.randint(1, 10))) for _ in range(count)]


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
        {name: partial(step, losses[name], held) for name, held in zip(losses, optimizers, strict=True)}
    )
    report("Full training step, SmolLM2, 2 × 128 tokens", seconds, "refzoo", "transformers")
