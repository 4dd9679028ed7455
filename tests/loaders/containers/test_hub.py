"""Sources on the hub: their spellings, the choice of a GGUF, revisions, and a hub that fails."""

import shutil
import threading

import gguf
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

import refzoo
from mock_hub import REPO, MockHub
from refzoo import RefzooError
from refzoo.loaders.containers.gguf_choice import default_model, gguf_models, tagged
from refzoo.loaders.containers.hub_address import HubAddress, parse_address
from refzoo.loaders.containers.sources import open_source, resolve_source
from refzoo.loading import as_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield server
        server.shutdown()
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.fixture
def ggufs(tiny):
    return lambda *names: dict.fromkeys(names, tiny("qwen3", "q8_0").read_bytes())


def files_of(folder, prefix=""):
    return {prefix + file.name: file.read_bytes() for file in folder.iterdir()}


def time_out(monkeypatch):
    def wait(*_, **__):
        raise TimeoutError("timed out")

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", wait)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("a/b", {}),
        ("hf.co/a/b:Q8_0", {"tag": "Q8_0"}),
        ("huggingface.co/a/b", {}),
        ("https://www.huggingface.co/a/b/?library=x#usage", {}),
        ("https://huggingface.co/a/b.git", {}),
        ("https://huggingface.co/a/b/tree/v1.0", {"revision": "v1.0"}),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3/Q8_0", {"revision": "refs/pr/3", "path": "Q8_0"}),
        ("https://huggingface.co/a/b/blob/refs/pr/3/m.gguf", {"revision": "refs/pr/3", "path": "m.gguf"}),
        ("https://hf.co/a/b/tree/team%2Fdev", {"revision": "team/dev"}),
        ("https://hf.co/a/b/resolve/main/x/m%20%2B.gguf?download=true", {"revision": "main", "path": "x/m +.gguf"}),
        ("https://huggingface.co/a/b?show_file_info=x%2Fm.gguf", {"path": "x/m.gguf"}),
        ("a/b/x/m.gguf", {"path": "x/m.gguf"}),
    ],
)
def test_spellings(text, fields):
    assert parse_address(text) == HubAddress("a/b", **fields)


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        ("m-BF16 m-Q8_0 m-q4_k_m", "", "m-q4_k_m"),
        ("m-BF16 m-Q4_0 m-Q8_0", "", "m-Q8_0"),
        ("imatrix m-Q5_K m-Q6_K mmproj-Q8_0 eagle3-m-Q4_K_M", "", "m-Q5_K"),
        ("dflash-m-Q8_0 m-Q8_0 m-mtp-Q8_0 mmproj-Q8_0", "Q8_0", "m-Q8_0"),
        ("m-q4_k_m-imat mtp-m-Q4_K_M", "Q4_K_M", "m-q4_k_m-imat"),
        ("m-Q4_K_M-imat m-Q4_K_M", "Q4_K_M", "m-Q4_K_M"),
        ("m-imatrix-Q4_K_M m-imatrix-Q8_0", "Q8_0", "m-imatrix-Q8_0"),
        ("m_Q4_0 m_Q8_0", "q8_0", "m_Q8_0"),
        ("a/b/m-Q8_0-00002-of-00002 a/b/m-Q8_0-00001-of-00002", "Q8_0", "a/b/m-Q8_0-00001-of-00002"),
        ("m-BF16 m-Q6_K_L", "F16", None),
        ("m-BF16 m-Q6_K_L", "Q6_K", None),
    ],
)
def test_the_choice_of_a_gguf(names, tag, chosen):
    models = gguf_models([f"{name}.gguf" for name in names.split()])
    matches = tagged(models, tag) if tag else [default_model(models)]
    assert matches == ([f"{chosen}.gguf"] if chosen else [])


def test_latest_is_the_default(hub, ggufs):
    hub.push(ggufs("m-Q8_0.gguf"))
    assert resolve_source(f"{REPO}:latest").container.path.name == "m-Q8_0.gguf"


def test_a_choice_made_for_the_user_is_named_and_recorded(hub, ggufs):
    commit = hub.push(ggufs("m-Q8_0.gguf", "m-Q4_K_M.gguf", "imatrix.gguf"))
    with pytest.warns(UserWarning, match=r"m-Q4_K_M\.gguf is used.*m-Q8_0\.gguf"):
        model = refzoo.load(REPO)
    assert (model.source, model.revision) == (f"{REPO}/m-Q4_K_M.gguf", commit)
    assert set(hub.fetched) == {(commit, "m-Q4_K_M.gguf")}


def test_files_and_subfolders(hub, ggufs, tiny):
    commit = hub.push(ggufs("m-Q8_0.gguf", "x/y/m 1.gguf") | files_of(tiny("llama"), "llama/"), "dev")
    for source, architecture in (
        ("https://huggingface.co/someone/m/blob/dev/x/y/m%201.gguf", "qwen3"),
        ("https://huggingface.co/someone/m/tree/dev/x", "qwen3"),
        ("https://huggingface.co/someone/m/tree/dev/llama", "llama"),
        ("https://huggingface.co/someone/m/resolve/dev/llama/model.safetensors", "llama"),
    ):
        model = refzoo.load(source)
        assert (model.config.model_type, model.revision) == (architecture, commit)
        assert refzoo.load_config(model.source, revision=model.revision) == model.config
    with pytest.raises(RefzooError, match=r"no other\.gguf"):
        refzoo.load(f"{REPO}/other.gguf", revision="dev")


def test_shards_are_fetched_together(hub, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m-Q8_0.gguf", "other", split_max_tensors=1)
    for name in "ab":
        writer.add_tensor(name, np.ones(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    hub.push({f"Q8_0/{file.name}": file.read_bytes() for file in tmp_path.glob("*.gguf")})
    for source in (REPO, f"{REPO}:Q8_0", f"{REPO}/Q8_0/m-Q8_0-00002-of-00002.gguf"):
        assert list(refzoo.load_state_dict(source, names="file")) == ["a", "b"]


def test_a_push_during_a_load_changes_nothing(hub, tiny):
    commit = hub.push(files_of(tiny("llama")))
    hub.after_listing = lambda: hub.push(files_of(tiny("qwen3")))
    model = refzoo.load(REPO)
    assert (model.config.model_type, model.revision) == ("llama", commit)
    assert {revision for revision, _ in hub.fetched} == {commit}


def test_every_opener_takes_a_revision(hub, tiny):
    old = hub.push(files_of(tiny("llama")))
    hub.push(files_of(tiny("qwen3")))
    summary = refzoo.inspect(REPO, revision=old)
    assert (summary.architecture, summary.revision, summary.refusal) == ("llama", old, None)
    assert old in str(summary)
    for opener in (refzoo.load, refzoo.load_config, refzoo.load_tokenizer, refzoo.load_state_dict, as_model):
        opener(REPO, revision=old)
        with pytest.raises(RefzooError, match=r"revision is for a model on the hub.*local"):
            opener(tiny("llama"), revision=old)
    assert {revision for revision, _ in hub.fetched} == {old}
    local = refzoo.load(tiny("llama"))
    assert local.revision is None
    with pytest.raises(RefzooError, match=r"already loaded.*revision"):
        as_model(local, revision=old)


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        (REPO, "absent", "revision absent.*no such revision"),
        (REPO, 3, "revision must be"),
        (f"hf.co/{REPO}/tree/main", "dev", "revision dev: the URL names another"),
        (f"{REPO}:Q2_K", None, "no Q2_K file; it has m-Q8_0"),
        (f"hf.co/{REPO}/tree/main/absent", None, "no such folder"),
        ("hf.co/datasets/a/b", None, "not a model's"),
        ("checkpoints/run/m.gguf", None, r"checkpoints/run/m\.gguf: no such file or folder.*no such model on the hub"),
        ("checkpoints/m.gguf", None, "no such file or folder"),
        ("checkpoints/run/last", None, "no such file or folder"),
    ],
)
def test_bad_sources(hub, ggufs, source, revision, message):
    hub.push(ggufs("m-Q8_0.gguf"))
    with pytest.raises(RefzooError, match=message):
        refzoo.load(source, revision=revision)


def test_a_local_folder_passes_over_companions(tiny, tmp_path):
    for name in ("m-q8_0-imat", "imatrix", "mtp-m-Q8_0"):
        shutil.copy(tiny("qwen3", "q8_0"), tmp_path / f"{name}.gguf")
    for source in (tmp_path, f"{tmp_path}:Q8_0"):
        assert open_source(source).path.name == "m-q8_0-imat.gguf"


def test_what_the_cache_lacks_is_blamed_on_the_failure(hub, ggufs, tiny, monkeypatch):
    hub.push(ggufs("m-Q8_0.gguf", "m-Q4_K_M.gguf"))
    hub.push(files_of(tiny("llama")), "folder")
    open_source(f"{REPO}:Q8_0")
    refzoo.load_config(REPO, revision="folder")
    hub.status = 503
    with pytest.raises(RefzooError, match=r"cache.*status 503.*no Q4_K_M file"):
        refzoo.load(f"{REPO}:Q4_K_M")
    time_out(monkeypatch)
    for source, revision in ((f"{REPO}:Q4_K_M", None), (f"{REPO}/m-Q4_K_M.gguf", None), (REPO, "folder"), (REPO, "x")):
        with pytest.raises(RefzooError, match="timed out"):
            refzoo.load_state_dict(source, revision=revision)
    with pytest.warns(UserWarning, match=r"timed out.*m-Q8_0\.gguf is used"):
        open_source(REPO)


def test_a_failed_download_gives_its_cause(hub, ggufs):
    hub.push(ggufs("m.gguf"))
    hub.after_listing = lambda: setattr(hub, "status", 403)
    with pytest.raises(RefzooError, match=r"m\.gguf.*status 403"):
        refzoo.load(REPO)


def test_the_cache_serves_each_revision(hub, tiny, monkeypatch):
    commits = {None: hub.push(files_of(tiny("llama"))), "refs/pr/1": hub.push(files_of(tiny("qwen3")), "refs/pr/1")}
    online = {revision: refzoo.load(REPO, revision=revision).config for revision in commits}
    time_out(monkeypatch)
    for revision, commit in commits.items():
        for name in (revision, commit):
            model = refzoo.load(REPO, revision=name)
            assert (model.config, model.revision, model.source) == (online[revision], commit, REPO)


def test_the_cache_serves_what_was_fetched_by_commit(hub, ggufs, monkeypatch):
    commit = hub.push(ggufs("m-Q8_0.gguf"))
    open_source(REPO, revision=commit)
    time_out(monkeypatch)
    with pytest.raises(RefzooError, match="timed out"):
        resolve_source(f"{REPO}:Q8_0")  # The cache cannot say which commit is main's.
    assert resolve_source(f"{REPO}:Q8_0", revision=commit).revision == commit
