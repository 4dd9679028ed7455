"""A language model as a `PreTrainedModel`, for Trainer, peft, TRL and lm-eval. Only this file imports transformers."""

import copy
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
import transformers
from packaging.version import Version
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as LORA_TARGETS
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast

from refzoo.loaders.edits import is_exactly, replaced_method
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.loaders.tokenizers.tokenizer_folder import token_id_settings, write_tokenizer
from refzoo.models import CausalLM
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops import KVCache
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.watching import is_watched
from refzoo.watching import Prompts, checkpointing, hooked, router_logits, running

OLDEST = "5.27"  # Within version 5, transformers has renamed the cache and much of its interface.
if Version(transformers.__version__) < Version(OLDEST):
    raise RefzooError(f"as_transformers needs transformers {OLDEST} or later; upgrade it")

IGNORED_LABEL = -100
SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
EXPERT_SETTINGS = ("num_experts", "num_experts_per_tok", "router_aux_loss_coef")
ONE_TEXT_A_ROW = "give each text its own row, without packing or padding_free"
WAYS_ON = {
    "inputs_embeds": "give input_ids, and change the embeddings with refzoo.patch",
    "output_attentions": "use refzoo.capture",
    "output_hidden_states": "use refzoo.capture",
    "cu_seq_lens_q": ONE_TEXT_A_ROW,
    "seq_idx": ONE_TEXT_A_ROW,
}
_PROMPT_WIDTH: ContextVar[int | None] = ContextVar("prompt_width", default=None)  # within `generate`
_views: "weakref.WeakValueDictionary[str, RefzooForCausalLM]" = weakref.WeakValueDictionary()  # by their folders


class Cache:
    """refzoo's cache, with the methods that `generate` calls."""

    is_compileable = False
    layers = ()

    def __init__(self, held: KVCache) -> None:
        self.held = held

    @property
    def is_croppable(self) -> bool:
        return self.held.can_rewind

    def get_seq_length(self) -> int:
        return self.held.span

    def get_recurrent_states_to_keep(self) -> int:
        return 0

    def activate_past_recording(self, **options: object) -> None:
        cause = "assisted decoding must rewind the cache, and this model's recurrent state cannot"
        require(self.is_croppable, f"{cause}; leave out assistant_model and prompt_lookup_num_tokens")

    def crop(self, tokens: int) -> None:
        """A positive number is how many tokens to keep, and a negative one how many to drop."""
        span = self.held.span
        self.held.rewind(min(tokens, span) if tokens > 0 else span + tokens)

    def reorder_cache(self, order: Tensor) -> None:
        """For beam search. All rows have the same length, since their padding is in the cache too."""
        for state in filter(None, self.held.states):
            for name, values in state.tensors().items():
                if name != "rows":  # This one only numbers the rows.
                    setattr(state, name, values[order.to(values.device)])
        self.held.positions = self.held.positions[order]


class RefzooConfig(transformers.PreTrainedConfig):
    """Its type is not the family's, for which peft would look for transformers' stacked experts."""

    model_type = "refzoo"
    keys_to_ignore_at_inference: ClassVar = ["cache", "router_logits", "aux_loss"]
    use_cache: bool = True
    auto_map: ClassVar[dict[str, str]] = {}  # TRL reads this of a class that is not transformers' own.


class RefzooForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = RefzooConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    gradient_checkpointing = False
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    live: CausalLM

    def __init__(self, live: CausalLM, tokenizer: Tokenizer, source: str) -> None:
        own = live.config
        token_ids = token_id_settings(tokenizer) | {"eos_token_id": list(tokenizer.end_ids) or None}
        settings = {name: getattr(own, name) for name in (*SIZES, "tie_word_embeddings")}
        if isinstance(own, ExpertsConfig):
            settings |= {name: getattr(own, name) for name in EXPERT_SETTINGS} | {"output_router_logits": False}
        super().__init__(RefzooConfig(max_position_embeddings=own.context, **settings, **token_ids))
        # With one table of children, a layer that peft replaces here is replaced in the live module too.
        self.__dict__.update(live=live, _modules=live._modules, training=live.training)
        self.own_tokenizer = tokenizer
        self.name_or_path = source  # peft names this as an adapter's base.
        self.generation_config = transformers.GenerationConfig(**token_ids)
        self.post_init()
        self._make_folder()

    def _make_folder(self) -> None:
        """TRL loads its reference model and a missing tokenizer from the config's path. The folder has no weights."""
        root = tempfile.mkdtemp(prefix="refzoo-")
        weakref.finalize(self, shutil.rmtree, root, ignore_errors=True)
        folder = Path(root, self.live.config.model_type)
        self.config.architectures = [type(self).__name__]
        self.config.save_pretrained(folder)
        write_tokenizer(self.own_tokenizer, folder)
        self.config.name_or_path = str(folder)
        _views[str(folder)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_folder()  # A copy is its own reference.

    @classmethod
    def from_pretrained(cls, path: object, *arguments: object, **options: object) -> "RefzooForCausalLM":
        """A copy of a view as it is now, with its edits, patches and packed weights."""
        view = _views.get(str(path))
        if view is None:
            raise RefzooError(f"{path} only serves Trainer to resume; write a model with refzoo's model.save")
        return cls(copy.deepcopy(view.live), view.own_tokenizer, view.name_or_path).eval()

    def init_weights(self) -> None:
        """The live module's weights stay as they are."""

    def tie_weights(self, *arguments: object, **options: object) -> None:
        """They are tied or apart as the live module has them."""

    def enable_input_require_grads(self) -> None:
        """Our checkpointing needs no such hook, which would stay on the live module."""

    def disable_input_require_grads(self) -> None:
        """There is no hook to remove."""

    def init_continuous_batching(self, *arguments: object, **options: object) -> NoReturn:
        raise RefzooError("continuous batching needs transformers' own attention; use generate")

    def train(self, mode: bool = True) -> "RefzooForCausalLM":
        self.live.training = mode
        return super().train(mode)

    def generate(self, inputs: Tensor | None = None, *arguments: object, **options: Any) -> Any:
        mask = options.get("attention_mask")
        is_ready = mask is None or mask[:, -1].all()
        require(is_ready, 'generate cannot continue a row that ends in padding; tokenize with padding_side="left"')
        ids = options.get("input_ids", inputs)
        token = _PROMPT_WIDTH.set(1 if ids is None else ids.shape[1])
        try:
            return super().generate(inputs, *arguments, **options)
        finally:
            _PROMPT_WIDTH.reset(token)

    def _prepare_cache_for_generation(
        self, settings: Any, model_kwargs: dict[str, Any], mode: object, batch: int, longest: int
    ) -> None:
        require(not settings.cache_implementation, "the model has only refzoo's cache; leave out cache_implementation")
        if settings.use_cache and model_kwargs.get("cache") is None:
            rows = batch * max(settings.num_beams, settings.num_return_sequences)
            model_kwargs["cache"] = Cache(self.live.new_cache(rows, 1))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        *,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_router_logits: bool | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        cache = others.pop("past_key_values", None) or cache
        for_loss = {name: others.pop(name, None) for name in ("num_items_in_batch", "shift_labels")}
        ids = _only_ids(input_ids, others)
        if use_cache is None:
            use_cache = self.config.use_cache and labels is None and not self._recomputes
        if cache is None and use_cache:
            cache = Cache(self.live.new_cache(*ids.shape))
        keep = None
        if isinstance(logits_to_keep, Tensor) or logits_to_keep:
            chosen = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-logits_to_keep, None)
            keep = torch.arange(ids.shape[1], device=ids.device)[chosen].expand(len(ids), -1)
        prompts = _prompts(len(ids), attention_mask, labels)
        with running(prompts), self._routing(output_router_logits) as routed:
            logits = self._run(ids, attention_mask, position_ids, cache, keep)

        loss = aux_loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.shape[-1], **for_loss)
        if routed:
            from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

            real = None if attention_mask is None else attention_mask[:, -ids.shape[1] :]
            used = self.config.num_experts_per_tok
            aux_loss = load_balancing_loss_func(_by_token(routed), self.config.num_experts, used, real)
            loss = None if loss is None else loss + self.config.router_aux_loss_coef * aux_loss
        output = MoeCausalLMOutputWithPast(
            loss=loss, aux_loss=aux_loss, logits=logits, cache=cache, router_logits=_by_token(routed)
        )
        return output.to_tuple() if return_dict is False else output

    @property
    def base_model(self) -> Any:
        """TRL calls this for the hidden states, and multiplies them by the head's weight itself."""
        return self._hidden_states

    def _hidden_states(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        output_router_logits: bool | None = None,
        return_dict: bool | None = None,
        **others: object,
    ) -> MoeModelOutputWithPast:
        ids = _only_ids(input_ids, others)
        live = self.live
        head = live.lm_head
        is_plain = type(live).forward is CausalLM.forward and replaced_method(live) is None
        is_plain &= is_exactly(getattr(head, "original_module", head), nn.Linear)  # peft may train a copy of it.
        cause = "TRL computes the logits from lm_head's weight, which skips a patch, a hook or an edit on them"
        require(is_plain and not is_watched([head]) and not live._forward_hooks, f"{cause}; change model.norm's output")
        hidden: list[Any] = []
        with (
            running(Prompts(None, None)),  # TRL does not say where its prompts end.
            hooked(live, ["model"], lambda path, output: hidden.append(output)),
            self._routing(output_router_logits) as routed,
        ):
            self._run(ids, attention_mask, position_ids, None, keep=ids[:, :0])
        return MoeModelOutputWithPast(last_hidden_state=hidden[-1], router_logits=_by_token(routed))

    @property
    def _recomputes(self) -> bool:
        return self.gradient_checkpointing and self.training and torch.is_grad_enabled()

    def _routing(self, is_wanted: bool | None) -> AbstractContextManager[list[Tensor]]:
        if is_wanted is None:
            is_wanted = getattr(self.config, "output_router_logits", False)
        return router_logits(self.live) if is_wanted else nullcontext([])

    def _run(
        self, ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None, keep: Tensor | None
    ) -> Tensor:
        # peft only warns of a parameter that it does not find, and would leave the experts as they are.
        adapters = vars(self).get("peft_config", {}).values()
        names_parameters = any(getattr(adapter, "target_parameters", None) for adapter in adapters)
        advice = "name their layers in target_modules, or open a saved adapter with refzoo.load"
        require(not names_parameters, f"peft's target_parameters cannot reach refzoo's experts; {advice}")
        is_ours = cache is None or isinstance(cache, Cache)
        require(is_ours, f"the model cannot use a {type(cache).__name__}; give the cache that it returned, or none")
        held = cache.held if cache else None
        end = ids.shape[1] + (held.span if held else 0)
        if mask is not None:
            fits = mask.shape == (len(ids), end)
            require(fits, f"attention_mask must be [{len(ids)}, {end}], cached tokens included, not {list(mask.shape)}")
            mask = None if mask.all() else mask.bool()
        positions = _positions(ids, mask, positions)
        length = end if positions is None else int(positions.max()) + 1
        context = self.live.config.context
        require(length <= context, f"a row has {length:,} tokens, and the model has a context of {context:,}")
        if held and end > held.capacity:
            held.grow(end * 3 // 2)
            if torch.is_grad_enabled():
                held.restore(held)  # The grown keys are a view, which autograd cannot write to again. This clones them.
        with checkpointing(self.live) if self._recomputes and not held else nullcontext():
            return self.live(ids, positions=positions, mask=mask, cache=held, keep=keep)


def _by_token(routed: list[Tensor]) -> tuple[Tensor, ...] | None:
    """The routers' logits as transformers gives them, [B·T, E]."""
    return tuple(logits.flatten(0, 1) for logits in routed) or None


def _only_ids(ids: Tensor | None, others: Mapping[str, object]) -> Tensor:
    """Refuses every other argument that asks for something."""
    asked = [name for name, value in others.items() if value is not None and value is not False]
    way_on = next((WAYS_ON[name] for name in asked if name in WAYS_ON), "leave that out")
    require(not asked, f"a refzoo model does not take {', '.join(asked)}; {way_on}")
    if ids is None or ids.ndim != 2:
        raise RefzooError("give input_ids, as [batch, tokens]")
    return ids


def _positions(ids: Tensor, mask: Tensor | None, given: Tensor | None) -> Tensor | None:
    """Padding takes up no position and has −1, as a patch's site expects."""
    count = ids.shape[1]
    positions = given
    if mask is not None:
        counted = mask.cumsum(1)[:, -count:] - 1
        positions = (counted if given is None else given).where(mask[:, -count:], -1)
    if positions is not None:
        restarts = (positions.diff() <= 0) & (positions[..., 1:] >= 0)
        require(not restarts.any(), f"position_ids start again, as in packed sequences; {ONE_TEXT_A_ROW}")
    return positions


def _prompts(rows: int, mask: Tensor | None, labels: Tensor | None) -> Prompts:
    """Tells a patch where the prompts end. Only `generate` and labels say so; lm-eval does not."""
    if labels is None:
        width = _PROMPT_WIDTH.get()
        return Prompts(None, None if width is None else [[width - 1]] * rows)
    is_prompt = labels == IGNORED_LABEL
    if mask is not None and mask.shape == labels.shape:
        is_prompt &= mask.bool()
    is_last = is_prompt & F.pad(labels[:, 1:] != IGNORED_LABEL, (0, 1))
    has_one_prompt = (is_last.sum(1) == 1).all()
    return Prompts(None, is_last.nonzero()[:, 1:].tolist() if has_one_prompt else None)


def view_and_tokenizer(live: CausalLM, tokenizer: Tokenizer, source: str) -> tuple[RefzooForCausalLM, Any]:
    named = dict(tokenizer.named)
    if tokenizer.end_ids and (end := tokenizer.backend.id_to_token(tokenizer.end_ids[0])):
        named.setdefault("eos_token", end)
        named.setdefault("pad_token", named["eos_token"])
    tokenizer = copy.copy(tokenizer)
    tokenizer.named = named
    view = RefzooForCausalLM(live, tokenizer, source)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(view.config.name_or_path)
    theirs.name_or_path = source
    return view, theirs


transformers.AutoConfig.register(RefzooConfig.model_type, RefzooConfig)
transformers.AutoModelForCausalLM.register(RefzooConfig, RefzooForCausalLM)
LORA_TARGETS[RefzooConfig.model_type] = LORA_TARGETS["llama"]  # for a LoraConfig that names none
