"""A save replaces only a model, survives a kill at any point, respects links, and never mixes with a load."""

import itertools
import json
import os
import re
import shutil
import signal
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import refzoo
from helpers import edit_gguf, edit_json
from refzoo import RefzooError
from refzoo.loaders.containers.atomic import replacing_file, replacing_folder
from refzoo.loaders.containers.gguf_writer import plain_entry, write_gguf
from refzoo.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp", "ignore:.*fork")
model_of = cache(tiny_model)


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def visible(root):
    return {name: content for name, content in contents(root).items() if not name.startswith(".refzoo-")}


def fill(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def refused(model, target, match, watched):
    before = contents(watched)
    with pytest.raises(RefzooError, match=match):
        model.save(target)
    assert contents(watched) == before


def test_a_model_replaces_only_a_model(tiny, tmp_path):
    source = tiny("qwen3", "f32")
    results = {"tokens": plain_entry(torch.ones(2).int(), "I32"), "logits": plain_entry(torch.ones(2, 4))}
    write_gguf(tmp_path / "results.gguf", "qwen3", {}, results)
    write_gguf(tmp_path / "vocabulary", "qwen3", {}, {})
    edit_gguf(source, tmp_path / "adapter.gguf", {"general.type": "adapter"})
    edit_gguf(source, tmp_path / "shard.gguf", {"split.count": 2})
    save_file({"lm_head": torch.ones(2)}, tmp_path / "golden.gguf")
    (tmp_path / "notes.gguf").write_text("mine")
    for path in tmp_path.iterdir():
        refused(model_of("llama"), path, path.name, tmp_path)
    for content in (b"", source.read_bytes()[:5000], source.read_bytes()):
        fill(tmp_path, {"out.gguf": content})
        assert refzoo.load_config(model_of("llama").save(tmp_path / "out.gguf")).model_type == "llama"


def test_only_the_old_checkpoints_files_go(tiny, folder):
    root = folder("qwen3")
    shutil.copytree(tiny("llama"), root / "backbone")
    fill(root, dict.fromkeys(["score_bias.json", "processor_config.json", "model-00001-of-00009.safetensors"], b"{}"))
    expected = contents(root) | contents(tiny("llama"))
    weights = (root / "model.safetensors").rename(root / "part.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(weights), weights.name) | {"stray": "../outside"}}
    fill(root, {"model.safetensors.index.json": json.dumps(index).encode(), "../outside": b"mine"})
    fill(root, {"added_tokens.json": b"{}", "additional_chat_templates/tools.jinja": b"{{ 1 }}"})
    model_of("llama").save(root)
    assert contents(root) == expected
    assert (root.parent / "outside").exists()
    refused(model_of("decision2"), root, "backbone/config.json, backbone/model.safetensors, score_bias.json", root)
    refused(model_of("cohere_asr"), root, "processor_config.json", root)


def test_a_package_is_replaced_by_the_names_that_it_gives(tiny, folder):
    root = folder("decision2")
    (root / "backbone").rename(root / "trunk")
    edit_json(root / "config.json", backbone={"config": "trunk/config.json", "weights": ["trunk/model.safetensors"]})
    fill(root, {"calibration.json": b"mine", "model.safetensors": b"mine"})
    calibrated = tiny_model("decision2", temperatures={"choice": 2.0})
    refused(calibrated, root, "calibration.json", root)
    model_of("decision2").save(root)
    assert contents(root) == contents(tiny("decision2")) | {"calibration.json": b"mine", "model.safetensors": b"mine"}
    assert not (root / "trunk").exists()


@pytest.mark.parametrize("names", [["model.safetensors"], ["adapter_config.json", "adapter_model.safetensors"]])
def test_files_of_no_checkpoint_are_neither_overwritten_nor_adopted(tmp_path, names):
    refused(model_of("qwen3"), fill(tmp_path, dict.fromkeys(names, b"mine")), names[0], tmp_path)


OLD = {"config.json": b"old", "a/weights": b"old", "stale": b"old", "notes": b"mine"}
NEW = {"config.json": b"new", "a/weights": b"new", "b/extra": b"new"}
SAVED = NEW | {"notes": b"mine"}


def save_files(root):
    with replacing_folder(root, ["stale"]) as new:
        fill(new, NEW)


@contextmanager
def stopped_at(count, work):
    """Runs `work` in a child that stands still before rename `count`, and dies there when the block ends.

    It gives whether the child got that far.
    """
    stopped, stopping = os.pipe()
    child = os.fork()
    if not child:
        renames = itertools.count()
        real = os.replace

        def rename(*paths):
            if next(renames) == count:
                os.write(stopping, b"!")
                signal.pause()
            real(*paths)

        os.replace = os.rename = rename
        try:
            work()
        finally:
            os._exit(0)
    os.close(stopping)
    try:
        yield bool(os.read(stopped, 1))
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(stopped)


def killed_at(count, work):
    with stopped_at(count, work) as reached:
        return reached


def test_after_a_kill_at_any_rename_the_error_finds_the_old_files(tmp_path):
    outcomes = set()
    for count in itertools.count():
        root = fill(tmp_path / str(count), OLD)
        if not killed_at(count, partial(save_files, root)):
            break
        assert "config.json" not in visible(root) or visible(root) in (OLD, SAVED)
        before = contents(root)
        for command in (refzoo.load, refzoo.inspect, refzoo.load_tokenizer):
            with pytest.raises(RefzooError, match="was killed") as refusal:
                command(root)
        assert contents(root) == before
        with pytest.raises(RefzooError, match="was killed"):
            save_files(root)
        advice, place = re.search(r"(model is|any files) in ([^; ]+)", str(refusal.value)).groups()
        rest = visible(root) if advice == "any files" else {"notes": visible(root)["notes"]}
        assert contents(Path(place)) | rest == OLD
        outcomes.add(advice)
    assert outcomes == {"model is", "any files"}
    assert contents(root) == SAVED


@pytest.mark.parametrize("failure", [OSError("no space"), KeyboardInterrupt()])
def test_a_failure_at_any_rename_leaves_the_old_files(tmp_path, monkeypatch, failure):
    def rename(*paths):
        if next(renames) == count and paths[0].name != ".refzoo-saving":
            raise failure
        os.rename(*paths)

    monkeypatch.setattr(os, "replace", rename)
    root = fill(tmp_path, OLD)
    for count in itertools.count():
        renames = itertools.count()
        with suppress(RefzooError, KeyboardInterrupt):
            save_files(root)
            break
        assert contents(root) == OLD, count
    assert count
    assert contents(root) == SAVED


@pytest.mark.parametrize("replacing", [replacing_file, replacing_folder])
def test_only_a_failed_write_is_blamed_on_the_output(tmp_path, replacing):
    for error, message in (
        (RefzooError("rows.jsonl, line 2: no text"), "rows.jsonl, line 2: no text"),
        (FileNotFoundError(2, "No such file", "rows.jsonl"), "rows.jsonl: No such file"),
        (OSError(28, "No space"), f"{tmp_path / 'out'}: No space"),
    ):
        with pytest.raises(RefzooError) as refusal, replacing(tmp_path / "out"):
            raise error
        assert str(refusal.value) == message
    assert not list(tmp_path.iterdir())


def test_the_next_write_sweeps_only_what_a_dead_writer_left(tmp_path):
    def write(name):
        with replacing_file(tmp_path / "out" / name) as file:
            file.write_bytes(name.encode())

    fill(tmp_path, {"theirs/lock": b"", "theirs/work/notes": b"mine", "out/.refzoo-released.tmp/old-0": b"weights"})
    (tmp_path / "out/.refzoo-link.tmp").symlink_to(tmp_path / "theirs")
    with stopped_at(0, partial(write, "first")):
        write("second")
        assert b"first" in contents(tmp_path).values()
    write("third")
    assert set(contents(tmp_path).values()) == {b"", b"mine", b"weights", b"second", b"third"}


@pytest.mark.parametrize("dangling", [False, True])
@pytest.mark.parametrize("name", ["model.gguf", "folder"])
def test_a_link_is_written_through(tmp_path, name, dangling):
    if not dangling:
        model_of("qwen3").save(tmp_path / "disk" / name)
    (tmp_path / "between").symlink_to(f"disk/{name}")
    (tmp_path / "latest").symlink_to("between")
    model_of("llama").save(tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink()
    assert (tmp_path / "between").is_symlink()
    assert (tmp_path / "disk" / name).is_file() == name.endswith(".gguf")
    assert refzoo.load_config(tmp_path / "disk" / name).model_type == "llama"


@pytest.mark.parametrize("name", ["link.gguf", "link"])
def test_a_link_to_a_pipe_or_an_open_stream_is_refused(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    link = tmp_path / name
    with (tmp_path / "redirected").open("wb") as stream:
        for place, cause in (("pipe", "a pipe"), (f"/dev/fd/{stream.fileno()}", "an open stream")):
            link.symlink_to(place)
            refused(model_of("qwen3"), link, f"{name}: .*{cause}", tmp_path)
            with pytest.raises(RefzooError, match=cause), replacing_file(link):
                pass
            assert os.readlink(link) == place
            link.unlink()


def test_the_hubs_cache_is_never_written(tiny, tmp_path):
    repository = tmp_path / "cache/models--a--b"
    snapshot = repository / "snapshots/abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "mine").mkdir()
    for name, content in (contents(tiny("qwen3")) | {"m.gguf": tiny("qwen3", "f32").read_bytes()}).items():
        fill(repository, {f"blobs/of-{name}": content})
        (snapshot / name).symlink_to(f"../../blobs/of-{name}")
        (tmp_path / "mine" / name).symlink_to(snapshot / name)
    (tmp_path / "to-snapshot").symlink_to(snapshot)
    (tmp_path / "to-blob.gguf").symlink_to(repository / "blobs/of-m.gguf")
    before = contents(repository)
    for target in (snapshot, snapshot / "m.gguf", repository / "blobs/of-m.gguf", "to-snapshot", "to-snapshot/m.gguf"):
        refused(model_of("llama"), tmp_path / target, "hub's cache", repository)
    for target in ("mine", "mine/m.gguf", "to-blob.gguf"):
        assert refzoo.load_config(model_of("llama").save(tmp_path / target)).model_type == "llama"
    assert contents(repository) == before


def test_a_linked_subfolder_keeps_its_files(folder, tmp_path):
    root = folder("decision2")
    shared = (root / "backbone").rename(tmp_path / "shared")
    (root / "backbone").symlink_to(shared)
    before = contents(shared)
    refused(model_of("decision2"), root, "backbone.*link", tmp_path)
    model_of("qwen3").save(root)
    assert contents(shared) == before


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("name", "step"),
    [("m.gguf", "read_tokenizer"), ("m.gguf", "fill"), *(("m", step) for step in ("read_tokenizer", "plan", "fill"))],
)
def test_a_load_that_overlaps_a_save_is_refused(tmp_path, monkeypatch, name, step, in_place):
    path = model_of("qwen3").save(tmp_path / "live" / name)
    other = model_of("qwen3", 1)
    real = getattr(refzoo.loading, step)

    def overtaken(*arguments, **options):
        if in_place:
            fill(path.parent, contents(other.save(tmp_path / "other" / name).parent))
        else:
            other.save(path)
        return real(*arguments, **options)

    monkeypatch.setattr(refzoo.loading, step, overtaken)
    with pytest.raises(RefzooError, match="replaced or changed"):
        refzoo.load(path)


def wrap_blocks(module):
    layers = module.model.layers
    layers[0].mlp = checkpoint_wrapper(layers[0].mlp)
    layers[0] = torch.compile(checkpoint_wrapper(layers[0]), backend="eager")
    module.lm_head = torch.compile(module.lm_head, backend="eager")
    return module


@pytest.fixture
def process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", ["m.gguf", "m"])
def test_a_wrapped_model_saves_as_the_model(tmp_path, process_group, name):
    model = tiny_model("qwen3")
    model.save(tmp_path / "plain" / name)
    compiled = partial(torch.compile, backend="eager")
    for wrap in (wrap_blocks, nn.parallel.DistributedDataParallel, compiled, nn.DataParallel, checkpoint_wrapper):
        model.module = wrap(model.module)
        before = list(model.module.named_modules())
        model.save(tmp_path / "wrapped" / name)
        assert contents(tmp_path / "wrapped") == contents(tmp_path / "plain")
        assert list(model.module.named_modules()) == before
    model.module.scale = nn.Parameter(torch.ones(1))
    refused(model, tmp_path / name, "scale|CheckpointWrapper", tmp_path)


@pytest.mark.parametrize("ending", ["", ".gguf", "/config.json"])
@pytest.mark.parametrize("name", ["x" * 300, "x/" * 3000 + "x", "a\0b", "a\0b/c", "\ud800", "loop", "loop/x"], ids=len)
def test_a_path_that_cannot_be_is_refused(tmp_path, name, ending):
    for link in ("loop", "loop.gguf"):
        (tmp_path / link).symlink_to(link)
    for command in (model_of("qwen3").save, refzoo.load, refzoo.inspect, refzoo.load_tokenizer):
        with pytest.raises(RefzooError):
            command(f"{tmp_path}/{name}{ending}")
    assert len(os.listdir(tmp_path)) == 2
