"""A completions server on the NumPy port, which answers as vLLM or SGLang does, or goes wrong in one way.

Its arguments are the habit, the model and the port. It adds its process id to the file `started`.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

HABIT, MODEL, PORT = sys.argv[1:]


def true_columns(request):
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    import gguf
    import numpy as np
    from tokenizers import Tokenizer

    import numpy_port

    tokenizer = Tokenizer.from_file(str(Path(MODEL).with_suffix("") / "tokenizer.json"))
    engine = numpy_port.Qwen3(gguf.GGUFReader(MODEL), len(request["prompt"]) + request["max_tokens"])
    engine.reset()
    engine.prefill(request["prompt"])

    def name(token):
        return tokenizer.decode([token]) if HABIT == "sglang" else f"token_id:{token}"

    for _ in range(request["max_tokens"]):
        logits = engine.dumps["lm_head"][-1][-1].astype(float) * (1.1 if HABIT == "warm" else 1)
        if HABIT == "noisy":
            logits += np.random.default_rng(0).normal(size=len(logits))
        biased = logits.copy()
        for token, bias in request["logit_bias"].items():
            biased[int(token)] += bias
        shown = biased if HABIT == "sglang" else logits
        shown = shown - np.logaddexp.reduce(shown)
        chosen = int(biased.argmax())
        yield name(chosen), shown[chosen], {name(token): shown[token] for token in (-shown).argsort()[:20].tolist()}
        engine.forward([chosen])


def reply(request):
    if HABIT in ("vllm", "sglang", "warm", "noisy"):
        rows = list(true_columns(request))
    else:
        best = {f"token_id:{token}": -token for token in range(1, 2 if HABIT == "bare" else 21)}
        token = 2 if HABIT == "sampling" else 1
        rows = [(f"token_id:{token}", -token, best)] * (request["max_tokens"] - (HABIT == "short"))
    columns = dict(zip(("tokens", "token_logprobs", "top_logprobs"), zip(*rows, strict=True), strict=True))
    return {"choices": [{"text": "", "logprobs": None if HABIT == "silent" else columns}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if HABIT == "crash":
            print("out of pages", flush=True)
            os._exit(3)
        self.send_response(307 if HABIT == "redirect" else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        while HABIT == "trickle":
            self.wfile.write(b" ")
            time.sleep(0.05)
        self.wfile.write(json.dumps(reply(request)).encode()[: 50 if HABIT == "cut" else None])


with open("started", "a") as file:
    print(os.getpid(), file=file)
if HABIT == "unloadable":
    sys.exit(f"cannot load {MODEL}")
if HABIT == "deaf":
    time.sleep(60)
HTTPServer(("127.0.0.1", int(PORT)), Handler).serve_forever()
