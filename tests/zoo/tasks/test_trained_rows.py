"""The record of trained rows stays on the user's machine, where it finds leaked rows."""

import shutil
import warnings

import pytest

import refzoo
from refzoo import RefzooError
from refzoo.tasks.trained_rows import fingerprint
from training_data import CHATS, speech_rows, write_lines

pytestmark = pytest.mark.filterwarnings("ignore")
PINS = [{"text": "My PIN is 4821", "label": "a"}, {"text": "My PIN is 0937", "label": "b"}]
OTHERS = [{"text": "one", "label": "a"}, {"text": "two", "label": "b"}]


def leaks(function, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*arguments, **options)
    return [str(each.message).split("trained on ")[1] for each in caught if "trained on " in str(each.message)]


def train(model, rows, output, method="head", task="classification", **options):
    return refzoo.finetune(model, rows, output, method, task, max_steps=1, **options).output


@pytest.mark.parametrize(
    ("name", "options"), [("out.gguf", {}), ("out", {}), ("lora", {"method": "lora", "adapter_only": True})]
)
def test_only_the_record_has_a_rows_hash(tiny, tmp_path, name, options):
    output = train(tiny("qwen3"), PINS, tmp_path / name, **options)
    hashed = fingerprint(PINS[0]["text"]).encode()
    holders = [path for path in tmp_path.rglob("*") if path.is_file() and hashed in path.read_bytes()]
    assert holders == list(tmp_path.glob(f"{name}.rows-*.txt"))
    assert leaks(refzoo.evaluate, output, PINS + OTHERS) == ["2 of these 4 texts"]


def test_a_record_belongs_to_one_model_and_its_copies(tiny, tmp_path):
    output = train(tiny("qwen3"), PINS, tmp_path / "out.gguf")
    converted = refzoo.load(output).save(tmp_path / "small.gguf", "q8_0")
    train(tiny("qwen3"), OTHERS, output)
    assert leaks(refzoo.evaluate, output, PINS) == []
    assert leaks(refzoo.evaluate, converted, PINS + OTHERS) == ["2 of these 4 texts"]
    shutil.copy(tiny("classifier", "q8_0"), output)
    assert leaks(refzoo.evaluate, output, [row | {"label": 0} for row in PINS + OTHERS]) == []


def test_training_on_and_calibrating_carry_the_record_to_another_folder(tiny, tmp_path):
    first = train(tiny("qwen3"), PINS, tmp_path / "a/out", task="decision", question="Which?")
    assert leaks(train, first, OTHERS, tmp_path / "b/out", task=None, eval_data=PINS) == ["2 of these 2 questions"]
    second = train(first, OTHERS, tmp_path / "b/out", task=None)
    calibrated = refzoo.calibrate(second, [{"text": "new", "label": "a"}], tmp_path / "c/out.gguf").output
    assert "trained_rows" not in refzoo.load(calibrated).metadata
    with pytest.raises(RefzooError, match="4 of its questions are also training rows"):
        refzoo.calibrate(calibrated, PINS + OTHERS, tmp_path / "again.gguf")


def test_texts_completions_and_chats_are_recorded(tiny, tmp_path):
    rows = [{"text": "It is so"}, {"prompt": "2+2=", "completion": "4"}, CHATS[0]]
    output = train(tiny("qwen3"), rows, tmp_path / "out", "full", None)
    assert leaks(refzoo.evaluate, output, [*rows, {"text": "It is not"}, CHATS[1]]) == ["3 of these 5 rows"]


def test_a_clip_is_recorded_by_its_sound(tmp_path):
    first, second = speech_rows(tmp_path)
    model = refzoo.tiny_model("cohere_asr", max_position_embeddings=40)
    seen = write_lines(tmp_path / "seen.jsonl", [first])
    mixed = write_lines(tmp_path / "mixed.jsonl", [first | {"text": "Other."}, second | {"text": first["text"]}])
    assert leaks(train, model, seen, tmp_path / "out", "full", None, eval_data=mixed) == ["1 of these 2 rows"]
