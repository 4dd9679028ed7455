"""The cases for serving engines: their causes are named from logits alone, and a check that is too loose is weak."""

import json
from unittest import mock

import numpy as np
import pytest
from gguf import GGUFReader

import numpy_port
import refzoo
from refzoo.conformance.texts import WORDS
from refzoo.tiny_tokenizers import trained_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def suite(tmp_path_factory, write_only):
    names = ("prefix-part", "batch-prefix", "rollback", "outlier-channels", "type-q4_k")
    return write_only(tmp_path_factory.mktemp("suite"), names)


def logits_of(engine):
    class LogitsAlone(engine):
        def prefill(self, ids):
            self.dumps_steps = False
            super().prefill(ids)
            self.dumps_steps = True

        def dump(self, name, x):
            return super().dump(name, x if self.dumps_steps else x[-1:]) if name == "lm_head" else x

    return lambda *paths: numpy_port.main(*paths, port=LogitsAlone)


def checked(suite, engine, case, **options):
    (result,) = refzoo.check(suite, logits_of(engine), only=case, features="rollback", **options).cases
    return result


class PartialPageShared(numpy_port.Qwen3):
    """A page of 16 is taken from the request before if its first token is the same."""

    before = ()

    def prefill(self, ids):
        hit = 0
        while hit + 16 < len(ids) and hit < len(self.before) and self.before[hit] == ids[hit]:
            hit += 16
        self.length = hit
        self.before = ids
        self.forward(ids[hit:])


class PositionsRestart(numpy_port.Qwen3):
    hit = None

    def prefill(self, ids):
        self.length = self.hit = 0 if self.hit is None else 32
        self.forward(ids[self.hit :])

    def positions(self):
        return super().positions() - np.float32(self.hit)


class FirstRowsPosition(numpy_port.Qwen3):
    first = None

    def prefill(self, ids):
        self.first = self.first or len(ids)
        self.offset = 0
        super().prefill(ids)
        self.offset = self.first - len(ids)

    def positions(self):
        return super().positions() + np.float32(self.offset)


class RejectedTokenStays(numpy_port.Qwen3):
    def reject(self, count):
        super().reject(max(count - 1, 0))


class PartsAveraged(numpy_port.Qwen3):
    def attend(self, q, keys, values):
        if len(q) > 1 or self.length <= 64:
            return super().attend(q, keys, values)
        shared = self.shared_heads()
        outputs = []
        for part in (slice(64), slice(64, self.length)):
            shares = np.exp(np.einsum("hd,shd->hs", q[0], keys[part, shared]) / np.float32(self.head_dim**0.5))
            outputs.append(np.einsum("hs,shd->hd", shares / shares.sum(1, keepdims=True), values[part, shared]))
        return (sum(outputs) / 2).reshape(1, -1)


class StepInWrongSlot(numpy_port.Qwen3):
    def layer_cache(self, layer):
        if len(self.slots) == 1:
            self.right, self.slots = self.slots, self.slots * 0
        return super().layer_cache(layer)

    def norm_and_rotate(self, x, layer, part):
        if len(x) > 1:
            return super().norm_and_rotate(x, layer, part)
        held, self.slots = self.slots, np.array([self.length - 1])
        rotated = super().norm_and_rotate(x, layer, part)
        self.slots = held
        return rotated

    def visible(self, key_slots):
        return key_slots[None] < self.length if len(self.slots) == 1 else super().visible(key_slots)


class OtherMistake(numpy_port.Qwen3):
    def attend(self, q, keys, values):
        return super().attend(q, keys, values) + np.float32(len(q) == 1) * np.tile(values[3, 0], self.heads) / 9


@pytest.mark.parametrize(
    ("engine", "case", "cause"),
    [
        (PartialPageShared, "prefix-part", "a wrongly shared page: 48 tokens are taken from request 0"),
        (PositionsRestart, "prefix-part", "positions that start again at 0 after a cached prefix of 32"),
        (FirstRowsPosition, "batch-prefix", "a row that has the position of request 0"),
        (
            PartsAveraged,
            "batch-prefix",
            "a softmax that is merged wrongly, from parts of 64 keys: their outputs are av",
        ),
        (StepInWrongSlot, "prefix-part", "keys in the wrong slot: those of position 45 are written over position 0"),
        (RejectedTokenStays, "rollback", "a rejected token that stayed in the cache (1 of 3)"),
    ],
)
def test_a_cause_is_named_from_logits_alone(suite, engine, case, cause):
    result = checked(suite, engine, case)
    assert result["status"] == "failed"
    assert result["likely_cause"].startswith(f"This matches {cause}"), result


def test_a_mistake_that_no_rule_reproduces_gets_no_name(suite):
    with mock.patch("refzoo.conformance.judging.MOST_SEARCHES", 0):
        result = checked(suite, OtherMistake, "batch-prefix")
    assert (result["status"], result["likely_cause"]) == ("failed", None)


def test_a_right_port_passes_the_rollback_that_it_must_declare(suite):
    features = {case["name"]: case["features"] for case in json.loads((suite / "suite.json").read_text())["cases"]}
    assert (features["qwen3/rollback"], features["qwen3/prefix-part"]) == (["rollback"], [])
    assert checked(suite, numpy_port.Qwen3, "rollback")["status"] == "passed"


def test_a_check_that_could_not_fail_is_weak(suite):
    assert checked(suite, numpy_port.Qwen3, "outlier-channels", arithmetic="int8")["status"] == "weak"
    for tolerance, blind_spot in ((2, "zeros would pass"), (0.3, "10% larger")):
        result = checked(suite, numpy_port.Qwen3, "type-q4_k", tolerance=tolerance)
        assert (result["status"], blind_spot in result["summary"]) == ("weak", True)


def test_larger_weights_fail_a_block_type_from_logits_alone(suite):
    class Larger(numpy_port.Qwen3):
        def dequantize(self, tensor):
            is_in_block = len(tensor.shape) > 1 and tensor.name.startswith("blk.")
            return super().dequantize(tensor) * np.float32(1.1 if is_in_block else 1)

    options = {"arithmetic": "ggml", "explain": False}
    assert checked(suite, numpy_port.Qwen3, "type-q4_k", **options)["status"] == "passed"
    assert checked(suite, Larger, "type-q4_k", **options)["status"] == "failed"


def test_an_oversized_output_is_not_read(suite):
    def port(model, given, output):
        with (output / "lm_head.bin").open("wb") as file:
            file.truncate(2**30)

    (result,) = refzoo.check(suite, port, only="type-q4_k").cases
    assert (result["status"], "far more than" in result["summary"]) == ("failed", True)


def test_the_files_look_like_published_ones(suite, tmp_path, write_only):
    assert GGUFReader(suite / "qwen3/models/type-q4_k.gguf").fields["general.file_type"].contents() == 14
    backend = trained_tokenizer(WORDS).backend
    pieces = backend.get_vocab(with_added_tokens=False)
    assert [piece for piece in pieces if len(backend.model.tokenize(piece)) > 1] == []

    quantised = write_only(tmp_path, ("length-1", "window"), quant="q8_0")
    (model,) = (quantised / "qwen3/models").iterdir()
    assert {tensor.tensor_type.name for tensor in GGUFReader(model).tensors if len(tensor.shape) > 1} == {"Q8_0"}
    with pytest.raises(refzoo.RefzooError, match="must be one of"):
        refzoo.suite(tmp_path, "qwen3", quant="q4_k")
