"""Flags that choose how a model runs, and what `inspect` derives from a model's own records."""

import json
from dataclasses import replace

import pytest
from typer.main import get_command

import refzoo
from helpers import JFK
from refzoo import inspection
from refzoo.cli import app
from refzoo.loaders.opening import read_checkpoint
from refzoo.loaders.registry import tiny_configs


class Loaded(Exception):
    pass


@pytest.mark.parametrize(
    ("flags", "fused"),
    [((), False), (("--fused",), True), (("--packed",), True), (("--packed", "--no-fused"), False)],
)
@pytest.mark.parametrize("command", ["generate", "transcribe", "evaluate"])
def test_fused_comes_with_packed_unless_a_flag_says_otherwise(cli, tiny, monkeypatch, tmp_path, command, flags, fused):
    def stop_at_the_step(model, *arguments, **bound):
        raise Loaded(model.fused)

    monkeypatch.setattr("refzoo.model.Model._step", stop_at_the_step)
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"audio": str(JFK), "text": "ask not", "language": "en"}))
    arguments = {
        "generate": (tiny("qwen3"), "It"),
        "transcribe": (tiny("cohere_asr"), JFK),
        "evaluate": (tiny("cohere_asr"), rows),
    }
    with pytest.raises(Loaded) as reached:
        cli(command, *arguments[command], *flags)
    assert reached.value.args == (fused,)


def test_a_model_of_another_task_is_sent_to_its_own_command(cli, tiny):
    assert "its task is decision; use `refzoo decide`" in cli("generate", tiny("decision2"), "It").err
    assert "its task is speech; use `refzoo transcribe`" in cli("generate", tiny("cohere_asr"), "It").err
    assert "its task is text; use `refzoo generate`" in cli("transcribe", tiny("llama"), JFK).err


def test_tiny_lists_the_model_types_as_its_help_promises(cli, tmp_path):
    assert ", ".join(tiny_configs()) in cli("tiny", "list", tmp_path / "out").err


def test_rope_is_shown_apart_also_under_a_head(tiny):
    text = refzoo.inspect(tiny("qwen3"))
    decision = refzoo.inspect(tiny("decision2"))
    assert text.rope["base"] == refzoo.load_config(tiny("qwen3")).rope.base
    assert decision.rope == text.rope
    assert "rope" not in text.config.keys() | decision.config["backbone"].keys()
    assert refzoo.inspect(tiny("cohere_asr")).rope is None


def test_inspect_names_the_tensors_that_are_passed_over(cli, tiny, monkeypatch):
    def read_with_a_tower(container, base, headers_only):
        checkpoint = read_checkpoint(container, base, headers_only)
        weights = checkpoint.weights()._replace(skipped={"vision tower": 12})
        return replace(checkpoint, weights=lambda: weights)

    assert "skipped" not in refzoo.inspect(tiny("qwen3"))
    monkeypatch.setattr(inspection, "read_checkpoint", read_with_a_tower)
    assert json.loads(cli("inspect", tiny("qwen3"), "--json").out)["skipped"] == {"vision tower": 12}
    assert "vision tower 12" in cli("inspect", tiny("qwen3")).out


def test_every_option_has_help():
    commands = get_command(app).commands
    assert not [(name, one.name) for name, command in commands.items() for one in command.params if not one.help]
