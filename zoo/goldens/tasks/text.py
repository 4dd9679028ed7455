"""The golden of a language model: a prompt, and the tokens that follow it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import Stored
from refzoo.models import CausalLM, DecoderConfig, ModelConfig
from refzoo.ops.errors import require

from ...model import AnyModel
from ...text.language import Chat, LanguageModel, Prompt
from ..inputs import Given
from ..llama_graphs import graph_of
from ..llama_graphs.graph import Graph
from ..llama_logits import LOGITS_PATH, write_results
from .decoding import DecodingInputs, DecodingRun, new_decoding, read_decoding

if TYPE_CHECKING:
    from ..stored_golden import Golden


@dataclass(frozen=True, kw_only=True)
class TextInputs(DecodingInputs):
    prompt: str

    def as_json(self) -> dict[str, Any]:
        return {"prompt": self.prompt, **self.decoding.as_json()}


class TextRun(DecodingRun):
    task = LanguageModel.task
    argument = "prompt"
    logits_path = LOGITS_PATH
    takes_padding = True
    module: CausalLM

    @classmethod
    def start(cls, model: AnyModel, given: Given) -> Self:
        assert isinstance(model, LanguageModel)
        # Both methods refuse a prompt of the other kind.
        prompt = model.chat_ids(cast(Chat, given.prompt)) if given.chat else cast(Prompt, given.prompt)
        ids = model.prompt_ids(prompt)
        text = prompt if isinstance(prompt, str) else model.tokenizer.decode(ids)
        decoding = new_decoding(ids, given, model.config.context, model.config.vocab_size)
        return cls(model, TextInputs(prompt=text, decoding=decoding))

    @classmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> TextInputs:
        prompt = inputs.get("prompt", str, "")
        return TextInputs(prompt=prompt, decoding=read_decoding(inputs, stored.get(cls.logits_path)))

    @classmethod
    def export(
        cls, golden: "Golden", path: Path, model: Source | None, revision: str | None, base: Source | None
    ) -> None:
        require(revision is None, "a text golden is exported without opening its model; leave out revision")
        require(base is None, "a text golden is exported without opening its model; leave out base")
        write_results(golden, path, str(model or golden.about.model.source))

    @classmethod
    def llama_graph(cls, config: ModelConfig) -> Graph:
        assert isinstance(config, DecoderConfig)
        return graph_of(config)

    def run_passes(self) -> None:
        self.decode(lambda ids, cache: self.module(ids, cache=cache), self.module.new_cache)
