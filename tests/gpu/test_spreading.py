"""Which part goes to which device."""

import json

import pytest
import torch

import refzoo
from helpers import GPU, close, needs_simulation, outputs
from refzoo import RefzooError, devices
from refzoo.loaders import memory
from refzoo.loaders.containers.stored import Stored
from refzoo.ops.watching import is_watched

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    model = refzoo.tiny_model("qwen3", num_hidden_layers=28, tie_word_embeddings=False)
    return model.save(tmp_path_factory.mktemp("deep") / "model.gguf")


@pytest.fixture
def free(monkeypatch):
    """Sets the free bytes of the GPUs."""

    def set_free(*nbytes):
        for module in (devices, memory):
            monkeypatch.setattr(
                module, "free_memory", lambda device: 2**40 if device.type == "cpu" else nbytes[device.index]
            )

    return set_free


def paths_on(model, device):
    return [path for path, own in model.devices.items() if str(own) == device]


def layers(start, stop):
    return [f"model.layers.{number}" for number in range(start, stop)]


OUTPUT = ["model.norm", "lm_head"]


@pytest.mark.parametrize(
    ("count", "on_gpu"),
    [(0, []), (1, OUTPUT), (3, layers(26, 28) + OUTPUT), (99, layers(0, 28) + OUTPUT), (-1, layers(0, 28) + OUTPUT)],
)
def test_gpu_layers_count_as_in_llama_cpp(deep, count, on_gpu):
    assert paths_on(refzoo.load(deep, GPU, gpu_layers=count), GPU) == on_gpu


@needs_simulation
def test_two_gpus_share_the_layers_by_their_free_memory(deep, free):
    free(3 * 10**9, 10**9)
    model = refzoo.load(deep, gpu_layers=10)
    assert paths_on(model, "sim:0") == layers(19, 27)
    assert paths_on(model, "sim:1") == layers(27, 28) + OUTPUT
    shown = "cpu and sim:0 and sim:1"
    assert shown in repr(model)
    assert shown in model._repr_html_()
    assert refzoo.load(deep, model.devices).devices == model.devices
    assert refzoo.load(deep, "cuda,model.layers.0=cpu", gpu_layers=10).devices == model.devices


def test_weights_and_cache_go_straight_to_their_layer_without_hooks(tiny, monkeypatch):
    read_to = {}
    read = Stored.read

    def spy(self, dtype=torch.float32, device="cpu"):
        read_to[self.name] = str(device)
        return read(self, dtype, device)

    monkeypatch.setattr(Stored, "read", spy)
    model = refzoo.load(tiny("qwen3_5"), {"": "cpu", "model.layers.1": GPU})
    assert {name.split(".")[2] for name, device in read_to.items() if device == GPU} == {"1"}
    for block, state in zip(model.module.model.layers, model.module.new_cache(1, 4).states, strict=True):
        assert len({tensor.device for tensor in (*state.tensors().values(), *block.parameters())}) == 1
    assert not is_watched(model.module.modules())
    assert not any("forward" in vars(module) for module in model.module.modules())


@pytest.mark.parametrize("ids_on", ["cpu", GPU])
def test_results_return_to_the_device_of_the_ids(deep, ids_on):
    module = refzoo.load(deep, GPU, gpu_layers=3).module
    ids = torch.tensor([[1, 2, 3]], device=ids_on)
    logits = module(ids, mask=torch.ones_like(ids), cache=module.new_cache(1, 3))
    assert logits.device == ids.device
    close(logits.detach().cpu(), refzoo.load(deep).logits([1, 2, 3])[None], 1e-4)


@pytest.mark.parametrize(
    "options", [{"device": f"{GPU}, *.experts=cpu"}, {"device": {"*.experts": "cpu"}, "gpu_layers": -1}]
)
@pytest.mark.filterwarnings("ignore:.*no other runtime")
def test_experts_can_stay_on_the_cpu(tiny, tmp_path, options):
    model = refzoo.load(tiny("qwen3_5_moe"), **options)
    for name, weight in model.module.model.layers.named_parameters():
        assert weight.is_cpu == (".experts." in name)
    close(outputs(model), outputs(refzoo.load(tiny("qwen3_5_moe"))), 5e-5)


def test_a_plain_path_wins_over_a_pattern(deep):
    model = refzoo.load(deep, {"model.layers.1": "cpu", "model.layers.?": 0, "": "cpu"})
    assert paths_on(model, GPU) == layers(0, 1) + layers(2, 10)


def test_a_tied_weight_stays_one(tmp_path):
    path = refzoo.tiny_model("qwen3", tie_word_embeddings=True).save(tmp_path / "tied.gguf")
    by_count = refzoo.load(path, GPU, gpu_layers=1)
    with pytest.warns(UserWarning, match="model.embed_tokens and lm_head share one weight, so both go to"):
        by_map = refzoo.load(path, {"": "cpu", "lm_head": GPU})
    for model in (by_count, by_map):
        assert model.module.lm_head.weight is model.module.model.embed_tokens.weight
        assert str(model.module.lm_head.weight.device) == GPU
        close(outputs(model), outputs(refzoo.load(path)), 5e-5)


@needs_simulation
def test_auto_fills_the_gpus_in_turn_and_leaves_room(deep, free):
    module = refzoo.load(deep).module
    block, embedding = (
        sum(weight.nbytes for weight in part.parameters()) for part in (module.model.layers[0], module.lm_head)
    )
    free((embedding + 3.5 * block) / devices.FILLED_SHARE, 2.5 * block / devices.FILLED_SHARE)
    model = refzoo.load(deep, "auto")
    assert paths_on(model, "sim:0") == ["model.embed_tokens", *layers(0, 3)]
    assert paths_on(model, "sim:1") == layers(3, 5)
    assert paths_on(model, "cpu") == layers(5, 28) + OUTPUT
    free(10**9, 10**9)
    assert set(map(str, refzoo.load(deep, "auto").devices.values())) == {"sim:0"}


def test_memory_is_checked_for_each_device(deep, free, monkeypatch):
    free(2000, 2000)
    assert paths_on(refzoo.load(deep, {"": "cpu", "model.norm": GPU}), GPU) == ["model.norm"]
    monkeypatch.setattr(Stored, "raw", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(RefzooError, match=f'2.0 kB are free on {GPU}; try .* device "auto" or fewer gpu_layers'):
        refzoo.load(deep, GPU, gpu_layers=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": {"model.layers.*": GPU}}, "no device is given for model.embed_tokens"),
        ({"device": {"": GPU, "model.layer.0": "cpu"}}, "'model.layer.0' matches nothing"),
        ({"device": {"": GPU, "model.layers.0.mlp": "cpu"}}, "model.layers.0.mlp cannot be on cpu by itself"),
        ({"device": {"": "disk"}}, "must be cpu, cuda or cuda:N, not 'disk'"),
        ({"device": f"{GPU},cpu"}, "gives the whole model two devices"),
        ({"gpu_layers": 1, "fused": True}, "fused=True needs float32 on the CPU"),
    ],
)
def test_a_map_that_cannot_be_followed_is_refused(tiny, options, message):
    with pytest.raises(RefzooError, match=message):
        refzoo.load(tiny("qwen3"), **options)


@pytest.mark.parametrize("flags", [["--gpu-layers", "2"], ["--device", "auto"], ["--device", "cpu,model.layers.1=0"]])
def test_the_flags(tiny, cli, flags):
    expected, done = (
        cli("generate", tiny("qwen3"), "It", "--max-new-tokens", 3, "--json", *more) for more in ([], flags)
    )
    assert json.loads(done.out)["token_ids"] == json.loads(expected.out)["token_ids"]
