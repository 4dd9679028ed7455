"""A small serving engine for Qwen3, as a port for the conformance suite. Like a server, it gives only logits.

It has block tables, a hashed prefix cache, continuous batching, chunked prefill, a split softmax and rollback.
The weights, norms and RoPE are those of the NumPy example. Its pool is large enough that no page is ever evicted.
"""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np

import numpy_port

PAGE = 16  # tokens
SPLIT = 32  # the keys in one part of a softmax
PASS_TOKENS = 56
PASS_ROWS = 8


@dataclass(eq=False)
class Row:
    prompt: list
    rounds: list  # those still to run
    tokens: list = field(default_factory=list)  # those in the cache
    table: list = field(default_factory=list)  # the block table: their pages, in order
    hit: int = 0  # how many came from the prefix cache
    logits: list = field(default_factory=list)  # the prompt's last, and then each step's


class Engine(numpy_port.Qwen3):
    def __init__(self, file, rows):
        lengths = [len(row.prompt) + sum(len(one["ids"]) for one in row.rounds) for row in rows]
        super().__init__(file, max(lengths))
        pages = sum(length // PAGE + 2 for length in lengths)
        self.pool = np.zeros((self.layers, 2, pages * PAGE, self.kv_heads, self.head_dim), np.float32)
        self.free = list(range(pages))
        self.owners = {}  # the only row that may write to each page
        self.cached = {}  # the page that starts with some tokens, by their hash
        self.work = {}  # the current pass: each row's new tokens

    def dump(self, name, x):
        return x

    # The scheduler

    def serve(self, rows):
        waiting, running = list(rows), []
        while waiting or running:
            self.work = {row: row.rounds[0]["ids"] for row in running if row.logits}
            prefilling = [row for row in running if not row.logits]
            while (room := PASS_TOKENS - sum(map(len, self.work.values()))) > 0:
                if not prefilling and waiting and len(running) < PASS_ROWS:
                    running.append(waiting.pop(0))
                    self.reuse_prefix(running[-1])
                    prefilling.append(running[-1])
                if not prefilling:
                    break
                row = prefilling.pop(0)
                self.work[row] = row.prompt[len(row.tokens) :][:room]
            for row, logits in zip(self.work, self.run_pass(), strict=True):
                self.finish_pass(row, logits)
            running = [row for row in running if row.rounds or not row.logits]

    def finish_pass(self, row, logits):
        if row.logits:
            accepted = row.rounds.pop(0)["accepted"]
            row.logits.extend(logits[:accepted])
            self.roll_back(row, len(logits) - accepted)
        elif len(row.tokens) == len(row.prompt):
            row.logits.append(logits[-1])
        self.publish(row, row.tokens)

    def roll_back(self, row, count):
        del row.tokens[len(row.tokens) - count :]

    # Pages and the prefix cache

    def page_hash(self, parent, ids):
        return hash((parent, *ids))

    def hashes(self, tokens):
        """A hash for each token, of its page up to it and of the pages before."""
        parent = 0
        for index in range(len(tokens)):
            key = self.page_hash(parent, tokens[index - index % PAGE : index + 1])
            yield key
            if (index + 1) % PAGE == 0:
                parent = key

    def publish(self, row, tokens):
        for index, key in enumerate(self.hashes(tokens)):
            self.cached.setdefault(key, row.table[index // PAGE])

    def reuse_prefix(self, row):
        for index, key in enumerate(self.hashes(row.prompt[:-1])):  # The last token must run, to give logits.
            if key not in self.cached:
                break
            row.table[index // PAGE :] = [self.cached[key]]
            row.hit = index + 1
        row.tokens = row.prompt[: row.hit]

    def new_page(self, row):
        page = self.free.pop()
        self.owners[page] = row
        return page

    def copy_on_write(self, row, number):
        shared = row.table[number]
        if self.owners[shared] is not row:
            own = row.table[number] = self.new_page(row)
            self.pool[:, :, own * PAGE : (own + 1) * PAGE] = self.pool[:, :, shared * PAGE : (shared + 1) * PAGE]

    def append(self, row, ids):
        if len(row.tokens) % PAGE:
            self.copy_on_write(row, len(row.tokens) // PAGE)
        row.tokens += ids
        while len(row.table) * PAGE < len(row.tokens):
            row.table.append(self.new_page(row))

    def slots_of(self, row, indices):
        return np.array(row.table)[indices // PAGE] * PAGE + indices % PAGE

    def new_indices(self, row):
        return np.arange(len(row.tokens) - len(self.work[row]), len(row.tokens))

    def write_slots(self, row):
        return self.slots_of(row, self.new_indices(row))

    # One pass, with all rows' tokens side by side

    def run_pass(self):
        for row, ids in self.work.items():
            self.append(row, ids)
        x = self.weights["token_embd"][np.concatenate(list(self.work.values()))]
        for layer in range(self.layers):
            x = self.block(x, layer)
        return self.by_row(self.product(self.norm(x, self.weights["output_norm"]), self.output_matrix()))

    def by_row(self, x):
        return np.split(x, np.cumsum([len(ids) for ids in self.work.values()])[:-1])

    def row_positions(self, row):
        return self.new_indices(row)

    def positions(self):
        return np.concatenate([self.row_positions(row) for row in self.work]).astype(np.float32)

    def attention(self, x, layer):
        x = self.norm(x, self.weights[f"blk.{layer}.attn_norm"])
        qkv = self.product(x, self.weights[f"blk.{layer}.attn_qkv"]).reshape(len(x), -1, self.head_dim)
        q, k, v = np.split(qkv, [self.heads, self.heads + self.kv_heads], axis=1)
        slots = np.concatenate([self.write_slots(row) for row in self.work])
        self.store(layer, slots, np.stack([self.norm_and_rotate(k, layer, "k"), v]))
        queries = self.by_row(self.norm_and_rotate(q, layer, "q"))
        mixed = [self.attend_row(row, q, layer) for row, q in zip(self.work, queries, strict=True)]
        return self.product(np.concatenate(mixed), self.weights[f"blk.{layer}.attn_output"])

    def store(self, layer, slots, keys_and_values):
        self.pool[layer][:, slots] = keys_and_values

    def mask(self, row, indices):
        return indices <= self.new_indices(row)[:, None]

    def attend_row(self, row, q, layer):
        q = q.transpose(1, 0, 2) / math.sqrt(self.head_dim)  # [H, T, Dh]
        outputs, log_sums = [], []
        for indices in np.split(np.arange(len(row.tokens)), range(SPLIT, len(row.tokens), SPLIT)):
            keys, values = self.pool[layer][:, self.slots_of(row, indices)][:, :, self.shared_heads()]
            scores = np.where(self.mask(row, indices), q @ keys.transpose(1, 2, 0), np.float32(-1e30))
            peak = scores.max(axis=-1, keepdims=True)
            shares = np.exp(scores - peak)
            total = shares.sum(axis=-1, keepdims=True)
            outputs.append(shares @ values.transpose(1, 0, 2) / total)
            log_sums.append(peak + np.log(total))
        return self.merge(np.stack(outputs), np.stack(log_sums)).transpose(1, 0, 2).reshape(q.shape[1], -1)

    def merge(self, outputs, log_sums):
        shares = np.exp(log_sums - log_sums.max(axis=0))
        return (outputs * shares).sum(axis=0) / shares.sum(axis=0)


def main(model, input, output, engine=Engine):
    if Path(model).is_dir() or not numpy_port.is_supported(file := gguf.GGUFReader(model)):
        return numpy_port.UNSUPPORTED
    case = json.loads(Path(input).read_text())
    rows = [
        Row(one["prompt_ids"], one.get("rounds") or [{"ids": [token], "accepted": 1} for token in one["step_ids"]])
        for one in case["requests"]
    ]
    server = engine(file, rows)
    for batch in [rows] if case["together"] else [[row] for row in rows]:
        server.serve(batch)
    for number, row in enumerate(rows):
        prefix = f"request.{number}." if number else ""
        np.save(Path(output, f"{prefix}lm_head.npy"), row.logits[0])
        for step, logits in enumerate(row.logits[1:]):
            np.save(Path(output, f"{prefix}step.{step}.lm_head.npy"), logits)
    return 0
