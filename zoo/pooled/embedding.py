"""Embedding texts."""

import reprlib
from functools import partial

from torch import Tensor, nn

from refzoo.arguments import require_count
from refzoo.batching import TokenRow
from refzoo.models import Embedder, EmbedderConfig
from refzoo.ops.errors import require

from .pooled_model import BATCH_SIZE, PooledModel, Texts


class EmbeddingModel(PooledModel[Embedder, EmbedderConfig]):
    task = "embedding"
    command = "embed"
    activity = "Embedding"

    def embed(
        self,
        texts: Texts,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        *,
        batch_size: int = BATCH_SIZE,
    ) -> Tensor:
        """[N, D], with rows of unit length if the model normalises them, as most do.

        `prompt` is put before each text, and `prompt_name` chooses one of `config.prompts`, such as "query".
        `dimensions` truncates each vector, which is then normalised again if the model normalises.
        """
        width = self.config.backbone.hidden_size
        if dimensions is None:
            dimensions = min(self.config.default_dimensions or width, width)
        dimensions = require_count("dimensions", dimensions)
        require(dimensions <= width, f"dimensions is {dimensions}, and the model's vectors have {width}")
        ids_of = partial(self.input_ids, prompt=self.chosen_prompt(prompt_name, prompt))
        return self._shortened(self._outputs(texts, ids_of, dimensions, batch_size), dimensions)

    def input_ids(self, text: str, prompt_name: str | None = None, prompt: str | None = None) -> list[int]:
        """The tokens that `embed` would run for one text."""
        prompt = self.chosen_prompt(prompt_name, prompt)
        if not self.config.uses_chat_template:
            return self.text_ids(prompt + text)
        system = [{"role": "system", "content": prompt}] if prompt else []
        chat = self.tokenizer.chat_prompt([*system, {"role": "user", "content": text}], add_generation_prompt=False)
        return self.text_ids(chat, add_special_tokens=False)

    def result_of(self, row: TokenRow, output: Tensor) -> Tensor:
        return self._shortened(output, self.config.default_dimensions or len(output))

    def _shortened(self, vectors: Tensor, dimensions: int) -> Tensor:
        is_cut = dimensions < self.config.backbone.hidden_size
        kept = vectors[..., :dimensions]
        return nn.functional.normalize(kept, dim=-1) if is_cut and self.config.normalises else kept

    def chosen_prompt(self, prompt_name: str | None = None, prompt: str | None = None) -> str:
        require(prompt_name is None or prompt is None, "give prompt_name or prompt, not both")
        if prompt is not None:
            require(isinstance(prompt, str), f"the prompt must be a string, not {reprlib.repr(prompt)}")
            return prompt
        prompts = self.config.prompts
        name = self.config.default_prompt_name if prompt_name is None else prompt_name
        if name is None:
            return ""
        require(name in prompts, f"there is no prompt named {name!r}; the model has {', '.join(prompts) or 'none'}")
        return prompts[name]
