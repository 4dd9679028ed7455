"""The cases of a suite: for each, a model, its requests and the bugs that it is there to reach."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from refzoo.loaders.families import FAMILIES, family_of
from refzoo.loaders.registry import architecture_of
from refzoo.loaders.saving import FLOAT_KINDS
from refzoo.models import DecoderConfig, HeadConfig, ModelConfig
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops import Llama3Scaling, LongRope, Yarn

from . import extremes
from .block_files import BLOCK_TYPES
from .models import ModelPlan, shallowest, small_config
from .stored_suite import ROLLBACK
from .texts import CHATS, TEXTS

BOUNDARIES = (8, 16, 32, 64, 128, 256, 512)  # the usual sizes of tiles and chunks
SHORT_OF = (32, 256)  # A prompt that is one short of these is also one short of a smaller tile's end.
STEPS = 2
FAR_STEPS = 70
LATE = 4100  # Default windows and contexts end at 4,096, and float16's whole numbers at 2,048.
# An encoder halves its frames of 10 ms three times, so these give about 8, 32 and 64 states.
CLIP_FRAMES = (9, 63, 64, 65, 255, 256, 257, 513)


@dataclass(frozen=True)
class Request:
    tokens: int = 0  # random ids
    steps: int = 0
    frames: int = 0  # for speech, of 10 ms
    fields: Mapping[str, object] = field(default_factory=dict)  # a text or messages, for the port to tokenize
    # Each case has one random text. The prompt, and then the steps, start with these stretches of it.
    shared: tuple[range, ...] = ()
    rounds: tuple[tuple[int, int], ...] = ()  # the steps in groups, each with its counts of kept and rejected tokens
    drafts: range = range(0)  # The rejected tokens start with this stretch of the text.
    has_high_ids: bool = False  # Its ids are from the end of the vocabulary.


@dataclass(frozen=True)
class CasePlan:
    name: str
    purpose: str
    model: ModelPlan
    requests: tuple[Request, ...]
    together: bool = False
    checks_ids: bool = False  # The port's own ids are judged, and no tensor.

    @property
    def features(self) -> list[str]:
        return [ROLLBACK] if any(request.rounds for request in self.requests) else []


SHORT = (Request(11, 3),)
ONE_STEP = (Request(11, 1),)
ACROSS_A_TILE = (Request(37, 2),)


def cases_for(config: ModelConfig) -> list[CasePlan]:
    """The simplest come first, since the first failure is then the easiest to read."""
    base = ModelPlan("base", small_config(config))
    if isinstance(config, DecoderConfig):
        groups = (_basics, _shapes, _real_sizes, _extremes, _ropes, _lengths, _decoding, _serving, _block_types, _texts)
        return [case for group in groups for case in group(base)]
    if isinstance(config, HeadConfig):
        return list(_of_a_head(base))
    return list(_of_speech(base))


def _basics(base: ModelPlan) -> Iterator[CasePlan]:
    yield CasePlan("short", "A short prompt and three cached steps", base, SHORT)
    requests: tuple[Request, ...] = (Request(21, STEPS), Request(6, STEPS), Request(13, STEPS))
    yield CasePlan(
        "second-request", "Nothing is left in the cache or the state from an earlier request", base, requests
    )
    requests = (Request(5, 3), Request(34, 3), Request(1, 3), Request(17, 3))
    yield CasePlan("ragged-batch", "Prompts of several lengths in one batch", base, requests, together=True)


def _lengths(base: ModelPlan) -> Iterator[CasePlan]:
    for tokens in (1, 2, 3):
        yield CasePlan(f"length-{tokens}", "A prompt shorter than any tile or window", base, (Request(tokens, STEPS),))
    for size in BOUNDARIES:
        for tokens, side in ((size - 1, "one short of"), (size, "that fills"), (size + 1, "one past")):
            if tokens >= size or size in SHORT_OF:
                purpose = f"A prompt {side} a tile or chunk of {size}"
                yield CasePlan(f"length-{tokens}", purpose, base, (Request(tokens, 1),))


def _decoding(base: ModelPlan) -> Iterator[CasePlan]:
    for size in (32, 512):  # The batches cross the sizes between.
        yield CasePlan(f"decode-across-{size}", f"Cached steps across position {size}", base, (Request(size - 2, 4),))
    yield CasePlan("decode-far", f"{FAR_STEPS} cached steps in a row", base, (Request(3, FAR_STEPS),))
    purpose = "Positions past 4,096, where 16-bit angles, default windows and small caches fail"
    yield CasePlan("late-positions", purpose, base, (Request(LATE, STEPS),))


def _serving(base: ModelPlan) -> Iterator[CasePlan]:
    """Pages have 8 to 256 tokens, so a multiple of 64 ends a page of most sizes, and 256 one of all."""

    def sharing(tokens: int, steps: int, *shared: range) -> Request:
        return Request(tokens, steps, shared=shared)

    in_turn = {
        "prefix-pages": (
            "Requests that start with the same whole pages, or are wholly in the cache",
            (sharing(70, 1, range(70)), sharing(75, 2, range(64)), sharing(64, 2, range(64))),
        ),
        "prefix-part": (
            "A request that shares part of a page, and then the first one's next turn",
            (sharing(45, 2, range(47)), sharing(50, 1, range(41)), sharing(67, 1, range(47))),
        ),
        "prefix-moved": (
            "The same pages of tokens after other beginnings, and at other positions",
            (
                sharing(131, 0, range(128)),
                sharing(66, 0, range(128, 192)),
                sharing(131, 1, range(128, 192), range(64, 128)),
                sharing(67, 1, range(64, 128)),
            ),
        ),
        "prefix-alike": (
            "Pages that differ only in their first token, their last or another, or in the order of two",
            (
                sharing(66, 0, range(64)),
                sharing(66, 0, range(5), range(64, 65), range(6, 64)),
                sharing(66, 0, range(2), range(3, 4), range(2, 3), range(4, 64)),
                sharing(66, 0, range(63), range(64, 65)),
                sharing(66, 0, range(64, 65), range(1, 64)),
            ),
        ),
        "prefix-long": (
            "Requests that share a page of 256 and part of the next",
            (sharing(290, 0, range(290)), sharing(295, 1, range(277))),
        ),
    }
    together = {
        "batch-5": (
            "Five rows that cross pages while decoding, and end at different steps",
            (Request(7, 1), Request(30, 4), Request(16, 2), Request(62, 5), Request(14, 3)),
        ),
        "batch-9": (
            "Nine rows, which is one more than a batch is often padded to",
            tuple(Request(tokens, 1 + tokens % 2) for tokens in (4, 15, 2, 9, 31, 6, 1, 12, 23)),
        ),
        "batch-long": (
            "Three rows, of which one crosses position 256 beside a very short one",
            (Request(127, 2), Request(255, 3), Request(2, 3)),
        ),
        "batch-prefix": (
            "Rows of one batch that share pages, two of them their whole prompt",
            (sharing(70, 1, range(70)), sharing(70, 3, range(70)), sharing(78, 3, range(64))),
        ),
    }
    for name, (purpose, requests) in (in_turn | together).items():
        yield CasePlan(name, purpose, base, requests, together=name in together)
    drafts = Request(13, 8, rounds=((2, 3), (3, 0), (1, 2), (2, 1)))
    yield CasePlan("rollback", "Steps of several tokens, of which the last are rejected", base, (drafts,))
    rows = (Request(61, 5, rounds=((1, 4), (3, 1), (1, 0))), Request(30, 5, rounds=((4, 0), (1, 2))), Request(9, 2))
    yield CasePlan("rollback-batch", "Rows that reject different numbers of tokens", base, rows, together=True)
    kept = (range(62), range(70, 73))
    drafts = Request(61, 4, shared=kept, rounds=((1, 4), (3, 0)), drafts=range(62, 66))
    turns = (drafts, sharing(70, 1, range(70)), sharing(68, 1, *kept))
    yield CasePlan("rollback-prefix", "Prompts that go on with the rejected tokens, and with the kept", base, turns)


def _variant(base: ModelPlan, name: str, purpose: str, requests: tuple[Request, ...], **changes: object) -> CasePlan:
    config = replace(base.config, **changes)  # type: ignore[arg-type]
    return CasePlan(name, purpose, ModelPlan(name, config), requests)


def _shapes(base: ModelPlan) -> Iterator[CasePlan]:
    config = base.config
    assert isinstance(config, DecoderConfig)
    fills_width = config.num_attention_heads * config.head_dim == config.hidden_size
    for name, heads, shared in (
        ("own", 4, 4),
        ("one-shared", 4, 1),
        ("threes", 6, 2),
        ("sixes", 12, 2),
        ("eights", 16, 2),
    ):
        purpose = f"{heads} query heads in groups of {heads // shared}"
        # transformers wants a Llama's width to be a multiple of its heads.
        width = heads * config.head_dim if fills_width else math.lcm(heads, config.hidden_size)
        sizes = {"num_attention_heads": heads, "num_key_value_heads": shared, "hidden_size": width}
        yield _variant(base, f"heads-{name}", purpose, ONE_STEP, **sizes)
    for name, is_tied in (("tied", True), ("untied", False)):
        purpose = "The output matrix is the embedding" if is_tied else "The output matrix is a tensor of its own"
        yield _variant(base, name, purpose, ONE_STEP, tie_word_embeddings=is_tied)
    widths = {"hidden_size": 104 if fills_width else 88, "intermediate_size": 101, "head_dim": 26, "vocab_size": 509}
    rope = replace(config.rope, width=config.rope.width and 6)
    yield _variant(base, "odd-widths", "Widths that fill no vector register", ACROSS_A_TILE, **widths, rope=rope)
    yield _variant(
        base, "deep", "Twelve layers, whose numbers sort otherwise as text", ONE_STEP, **vars(config.with_layers(12))
    )
    if windows := family_of(config).folder.windows:
        full_layers = (0,) if windows.counts_full_layers else ()
        purpose = "A sliding window of 16, in the second layer only" if full_layers else "A sliding window of 16"
        yield _variant(base, "window", purpose, ACROSS_A_TILE, sliding_window=16, full_layers=full_layers)
    if isinstance(config, ExpertsConfig):
        yield _variant(base, "one-expert", "Each token takes one expert", SHORT, num_experts_per_tok=1)
        yield _variant(base, "many-experts", "Some of 24 experts get no token", SHORT, num_experts=24)


def _real_sizes(base: ModelPlan) -> Iterator[CasePlan]:
    """Each model is large in one way only, which keeps the suite small."""
    assert isinstance(base.config, DecoderConfig)
    config = replace(shallowest(base.config), tie_word_embeddings=True)
    base = replace(base, config=config)
    fills_width = family_of(config).gguf.needs_even_heads
    for head_dim, group in ((64, 7), (128, 2), (256, 5)):
        shared = 1 if fills_width or head_dim > 128 else 2
        heads = group * shared
        width = heads * head_dim if fills_width else math.lcm(heads, 32)
        sizes = {"num_attention_heads": heads, "num_key_value_heads": shared, "hidden_size": width}
        purpose = f"Heads of {head_dim} channels, in groups of {group}"
        yield _variant(base, f"head-size-{head_dim}", purpose, ACROSS_A_TILE, **sizes, head_dim=head_dim)
    if not fills_width:  # Otherwise the largest heads have made such a model.
        yield _variant(base, "wide", "A width over 1,024", ONE_STEP, hidden_size=1088)
    if isinstance(config, ExpertsConfig):  # Such a suite has no room for it, and its dense relative's has it.
        return
    narrow = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    requests = (Request(3, STEPS, has_high_ids=True),)
    yield _variant(base, "high-ids", "Token ids over 65,535", requests, **narrow, vocab_size=66_048)


def _extremes(base: ModelPlan) -> Iterator[CasePlan]:
    edits = {
        "large-scores": ("Attention scores that overflow a naive softmax", extremes.large_scores),
        "large-gates": ("Inputs of the activation function that overflow a naive sigmoid", extremes.large_gates),
        "outlier-channels": (
            "Channels of thousands in the residual stream, whose squares overflow float16",
            extremes.outliers,
        ),
        "small-values": (
            "A residual stream so small that the norms' epsilon counts, and a row of zeros",
            extremes.small_values,
        ),
    }
    assert isinstance(base.config, DecoderConfig)
    changes: dict[str, dict[str, Any]] = {
        "large-scores": {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64},
        "small-values": {"rms_norm_eps": 3e-5},
    }
    for name, (purpose, edit) in edits.items():
        config = replace(base.config, tie_word_embeddings=False, **changes.get(name, {}))
        yield CasePlan(name, purpose, ModelPlan(name, config, edit), (Request(70, STEPS),))


def _ropes(base: ModelPlan) -> Iterator[CasePlan]:
    config = base.config
    assert isinstance(config, DecoderConfig)
    rope = replace(config.rope, base=5000.0)
    pairs = (rope.width or config.head_dim) // 2
    short, long = (tuple(1 + slope * pair / pairs for pair in range(pairs)) for slope in (0.5, 6.0))
    # Ports that choose LongRoPE's factors by the prompt's length, and those that go by their context, agree here.
    longrope = LongRope(short, long, original_context=256, magnitude=1.125)
    ropes = {
        "base": ("Another RoPE base", rope, 70),
        "linear": ("Linear RoPE scaling", replace(rope, scale=0.25), 70),
        "yarn": ("YaRN, with its attention factor", replace(rope, yarn=Yarn(4.0, 256)), 70),
        "llama3": ("Llama 3's RoPE scaling", replace(rope, llama3=Llama3Scaling(8.0, 256)), 70),
        "longrope-short": ("LongRoPE within its original length", replace(rope, longrope=longrope), 70),
        "longrope-long": ("LongRoPE past it", replace(rope, longrope=replace(longrope, is_long=True)), 270),
    }
    for name, (purpose, other, tokens) in ropes.items():
        yield _variant(
            base, f"rope-{name}", purpose, (Request(tokens, STEPS),), rope=other, max_position_embeddings=1024
        )


def _block_types(base: ModelPlan) -> Iterator[CasePlan]:
    wide = small_config(FAMILIES[base.config.model_type].tiny, fills_blocks=True)
    for kind in BLOCK_TYPES:
        name = f"type-{kind.lower()}"
        model = ModelPlan(name, wide, extremes.large_embedding, kind, has_random_blocks=True)
        if kind in FLOAT_KINDS:
            model = ModelPlan(name, base.config, kind=kind)
        yield CasePlan(name, f"Matrices in {kind}", model, (Request(5, 1),))


def _texts(base: ModelPlan) -> Iterator[CasePlan]:
    for name, (purpose, texts) in TEXTS.items():
        requests = tuple(Request(fields={"text": text}) for text in texts)
        yield CasePlan(f"tokenizer-{name}", purpose, base, requests, checks_ids=True)
    for name, (purpose, chats) in CHATS.items():
        requests = tuple(Request(fields={"messages": messages}) for messages in chats)
        yield CasePlan(f"template-{name}", purpose, base, requests, checks_ids=True)


def _of_a_head(base: ModelPlan) -> Iterator[CasePlan]:
    """A head's request has about so many tokens. Its backbone's own suite has the exact lengths."""
    config = base.config
    assert isinstance(config, HeadConfig)
    yield CasePlan("short", f"One short input for the task {architecture_of(config).task}", base, (Request(6),))
    several = (Request(40), Request(3), Request(17))
    yield CasePlan("second-request", "Nothing is left from an earlier request", base, several)
    yield CasePlan("ragged-batch", "The head reads each row's own tokens, and no padding", base, several, together=True)
    for tokens in (130, 520):
        yield CasePlan(f"length-{tokens}", "An input that is split into chunks", base, (Request(tokens),))
    for name, family in FAMILIES.items():
        if family.decision_names and name != config.backbone.model_type:  # Other programs know heads on these.
            below = replace(small_config(family.tiny), tie_word_embeddings=True)
            yield _variant(base, f"on-{name}", f"The head on a {name} backbone", several[:1], backbone=below)
    yield CasePlan("type-q8_0", "Matrices in Q8_0", replace(base, name="type-q8_0", kind="Q8_0"), several[:1])


def _of_speech(base: ModelPlan) -> Iterator[CasePlan]:
    yield CasePlan("short", "A short clip and three cached steps", base, (Request(frames=47, steps=3),))
    several = tuple(Request(frames=frames, steps=STEPS) for frames in (90, 21, 55))
    yield CasePlan("second-request", "Nothing is left from an earlier clip", base, several)
    yield CasePlan("ragged-batch", "Clips of several lengths in one batch", base, several, together=True)
    for frames in CLIP_FRAMES:
        purpose = "A clip whose frames are near a tile boundary of the encoder's states"
        yield CasePlan(f"frames-{frames}", purpose, base, (Request(frames=frames, steps=1),))
    yield CasePlan("decode-far", f"{FAR_STEPS} cached steps in a row", base, (Request(frames=47, steps=FAR_STEPS),))
    for kind in ("F16", "BF16", "Q8_0", "Q5_0", "Q4_0"):
        name = f"type-{kind.lower()}"
        yield CasePlan(name, f"Matrices in {kind}", replace(base, name=name, kind=kind), several[-1:])
