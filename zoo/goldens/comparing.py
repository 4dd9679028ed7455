"""The steps of one comparison: fit the port's tensors to the golden, judge them, and search for the cause."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.model import AnyModel
from refzoo.models import backbone_of
from refzoo.ops.errors import RefzooError, require

from .candidates.experts import is_summed
from .candidates.ids import generated_ids, prompts_of
from .candidates.logits import Agreement, agreement, are_log_probabilities, as_logits
from .candidates.names import from_hidden_states, near_names, renamed, unfused
from .candidates.reading import Candidate
from .candidates.replies import Choice, Reply
from .candidates.rows import fitted_rows
from .candidates.shapes import overlap
from .diagnose.causes import EndToEndSearch, ReplaySearch
from .diagnose.coarser import coarser_arithmetic, flags_for
from .diagnose.explanations import NO_FIT, Cause
from .diagnose.wrong_tokens import ids_cause
from .judge.generated import Generated
from .judge.judging import Finding, Judge
from .judge.replay import Replay
from .judge.report import Comparison
from .judge.scope import gaps_in, missing_names, weakness_of
from .judge.verdicts import Line, first_wrong, first_wrong_ids
from .record.arithmetic import BFLOAT16, FLOAT16, FLOAT32, GGML, Arithmetic, CacheType
from .record.inputs import IDS_KEY, MASK_KEY, STEPS
from .record.keys import Trait, has_trait, is_choices, some_names, split_key
from .record.routing import Flip
from .record.stored_golden import Golden


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What the user has stated about a comparison."""

    arithmetic: Arithmetic | None = None
    cache: CacheType | None = None
    required: Sequence[str] = ()
    requires_replay: bool = False
    tolerances: Mapping[str, float] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    earlier_ids: Sequence[int] = ()  # what the port ran before, for another request


class Comparing:
    def __init__(
        self, golden: Golden, port: Candidate, terms: Terms, open_model: Callable[[], AnyModel], must_open: bool
    ) -> None:
        """Unless it `must_open`, a model that cannot be had leaves the comparison to go end to end."""
        self.golden = golden
        self.terms = terms
        self.notes = [port.note] if port.note else []
        self.open_model = open_model
        self.model = self._model(must_open) if port.tensors else None
        self.port = replace(port, tensors=self._in_our_terms(port.tensors))
        self.tensors = self._shared_tensors()
        self.prompts = prompts_of(self.port.tensors, golden)
        self.tokens = generated_ids(self.port.tensors, golden)
        arithmetic = self._arithmetic().with_cache(terms.cache)
        self.judge = Judge(golden, self.port, self.tensors, arithmetic, self.notes, terms.tolerances)
        self.finding = Finding([])
        self.top1: float | None = None  # where the port gives tokens

    def verdict(self) -> Comparison:
        self.finding = self._finding()
        lines = self.finding.lines
        order = self.golden.about.order
        failure = first_wrong(lines)
        compared = {line["name"] for line in lines}
        not_compared = [key for key in order if key not in compared]
        missing = missing_names(self.terms.required, compared)
        ignored = self._ignored()
        is_replay = bool(self.model and (self.tensors or failure))
        lacks_replay = self.terms.requires_replay and not is_replay
        measured = self._agreement(lines)
        if failure:
            self._note_narrow_values(failure["name"])
        return Comparison(
            passed=bool(lines) and not failure and not missing and not lacks_replay,
            first_failure=failure["name"] if failure else next(iter(missing), None),
            likely_cause=self.finding.cause,
            tensors=[self._with_absolute_positions(line) for line in lines],
            not_compared=not_compared,
            not_in_golden=ignored,
            near_names=near_names(ignored, not_compared, self.golden.about.run_class.logits_path),
            missing=missing,
            gaps=gaps_in(self.golden, compared, is_replay, self.finding.extent),
            weakness=None if failure else weakness_of(lines, self.golden, self.port.reply is not None),
            would_pass_as=None,
            kl=measured.kl if measured else None,
            top1_agreement=measured.top1 if measured else self.top1,
            method="replay" if is_replay else "end to end",
            arithmetic=self.judge.arithmetic.name,
            cache_type=self.terms.cache.name if self.terms.cache else None,
            notes=self.notes,
            routing_flips=[self._at_absolute_position(flip) for flip in self.judge.flips],
        )

    def explain(self, report: Comparison, further: Callable[[], Cause | None] = lambda: None) -> None:
        """Adds the cause to the report. If the `further` search finds none either, it may be a coarser arithmetic."""
        failed = self.finding.failed
        if failed is None:
            return
        search: ReplaySearch | EndToEndSearch
        if isinstance(failed, Replay):
            search = ReplaySearch(failed, self.finding.lines, self.port, self.terms.earlier_ids, self.notes)
        else:
            search = EndToEndSearch(failed, self.finding.lines, self.notes)
        cause = search.cause() or further()
        if cause is None and (coarser := self._coarser_arithmetic()):
            report["would_pass_as"] = str(coarser)
            advice = f"This would pass as {coarser}; if the port computes so, state {flags_for(coarser)}"
            cause = f"{NO_FIT}. {advice}. If it does not, this is a mistake."
        report["likely_cause"] = cause or search.hints()

    def _model(self, must_open: bool) -> AnyModel | None:
        try:
            return self.open_model()
        except RefzooError as error:
            if must_open:
                raise
            advice = "compared end to end, which is less sharp and finds few causes; give --model to replay"
            self.notes.append(f"{advice} ({error})")
            return None

    def _in_our_terms(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        backbone = backbone_of(self.model.config) if self.model else None
        tensors = renamed(tensors, self.terms.names, self.notes)
        tensors = from_hidden_states(tensors, self.golden, backbone.num_hidden_layers if backbone else None)
        require(
            not any(values.is_complex() for values in tensors.values()), "a candidate's tensors must be real numbers"
        )
        return fitted_rows(unfused(tensors, self.golden), self.golden, self.notes)

    def _shared_tensors(self) -> dict[str, Tensor]:
        golden = self.golden
        tensors = {key: _floating(self.port.tensors[key]) for key in golden.about.order if key in self.port.tensors}
        summed = [key for key, values in tensors.items() if is_summed(key, values, golden.stored[key].shape)]
        if summed:
            title = "left out, since they are sums over the experts, as in transformers"
            self.notes.append(some_names(title, summed))
            tensors = {key: values for key, values in tensors.items() if key not in summed}
        if tensors and tensors.keys() <= set(golden.about.run_class.short_paths):
            self.notes.append("so few values can pass, or match a cause, by chance; save pool too")
        logits = [key for key in tensors if has_trait(key, Trait.LOGITS)]
        if normalised := [key for key in logits if are_log_probabilities(key, tensors[key], golden[key])]:
            self.notes.append(some_names("judged as log-probabilities", normalised))
        return tensors

    def _arithmetic(self) -> Arithmetic:
        if known := self.terms.arithmetic or self.port.arithmetic:
            return known
        computed = {key: values for key, values in self.tensors.items() if not is_choices(key)}
        if self.port.reply or (self.tokens and not computed):
            usual = GGML if self.golden.about.model.is_gguf else BFLOAT16
            self.notes.append(
                f"tokens do not show an arithmetic, so it is taken for {usual}; --arithmetic overrides that"
            )
            return usual
        stored = _stored_arithmetic(computed) if computed else FLOAT32
        if len({values.dtype for values in computed.values()}) > 1:
            guess = f"the candidate mixes dtypes, and is taken to compute in {stored.name}"
            self.notes.append(f"{guess}; --arithmetic overrides that")
        return stored

    def _finding(self) -> Finding:
        if wrong := self._wrong_prompt():
            return wrong
        if own_ids := [key for key in self.prompts if not self.golden.has_input(key)]:
            self.notes.append(f"the port's {own_ids[0]} are the golden's")
        if self.port.reply:
            decoding = self.golden.about.inputs.decoding
            require(
                not (decoding and decoding.step_ids), f"{self.golden.path}: a reply needs a golden without step_ids"
            )
            return self._of_reply(self.port.reply)
        bare_tokens = next((Reply([Choice(token, []) for token in ids]) for ids in self.tokens.values() if ids), None)
        if not self.tensors:
            return self._of_reply(bare_tokens) if bare_tokens else Finding([], self._nothing_in_common())
        finding = self.judge.by_replay(self.model) if self.model else self.judge.end_to_end()
        if bare_tokens and not first_wrong(finding.lines):
            of_tokens = self._of_reply(bare_tokens)
            if line := first_wrong(of_tokens.lines):
                line["name"] = split_key(line["name"])[0] + next(iter(self.tokens))
                return Finding([*finding.lines, line], of_tokens.cause)
        return finding

    def _wrong_prompt(self) -> Finding | None:
        reply = self.port.reply
        prompts = {"prompt_token_ids": reply.prompt_ids} if reply and reply.prompt_ids else self.prompts
        if line := first_wrong_ids(prompts, self.golden):
            self.notes.append(line["fault"])
            run = self.golden.run(self.model) if self.model else None
            return Finding([line], ids_cause(line, prompts[line["name"]], run))
        length = len(self.golden.about.inputs.passes()[""].ids)
        if reply and reply.prompt_length not in (None, length):
            fault = f"the server ran a prompt of {reply.prompt_length} tokens, and the golden has {length}"
            line = Line(name="prompt_tokens", passed=False, error=None, limit=0.0, shape=[], fault=fault)
            return Finding([line], f"The tokens differ: {fault}. Check its start token and its chat template.")
        return None

    def _of_reply(self, reply: Reply) -> Finding:
        generated = Generated(self.golden, reply, self.judge.end_to_end_limit, self._tokenizer)
        generated.judge()
        self.top1 = generated.same_tokens / max(len(generated.lines), 1)
        return Finding(generated.lines, generated.cause, extent=generated.ending)

    def _tokenizer(self) -> Tokenizer:
        try:
            self.model = self.model or self.open_model()
        except RefzooError as error:
            raise RefzooError(f"the reply has texts and no ids, so it needs the model's tokenizer: {error}") from None
        return self.model.tokenizer

    def _nothing_in_common(self) -> str:
        besides = f" but {IDS_KEY}" if self.prompts else ""
        example = self.golden.about.order[0]
        return f"The candidate has no tensor{besides} in common with the golden, whose names are like {example}."

    def _ignored(self) -> list[str]:
        """The port's names that played no part. Its copies of the golden's own inputs do not count."""
        used = {*self.tensors, *self.prompts, *self.tokens}
        return [
            key
            for key in self.port.tensors
            if key not in used and split_key(key)[1] != MASK_KEY and not self.golden.has_input(key)
        ]

    def _agreement(self, lines: Sequence[Line]) -> Agreement | None:
        """KL and top-1 agreement, over the logits that came from the golden's own tokens."""
        pairs = []
        for line in lines:
            key = line["name"]
            step = STEPS.number(key)
            has_turned = step is not None and any(turn <= step for turn in self.judge.turns)
            if key in self.tensors and has_trait(key, Trait.LOGITS) and "fault" not in line and not has_turned:
                ours = self.golden[key]
                tokens = len(self.model.tokenizer) if self.model else None
                if found := overlap(key, as_logits(key, self.tensors[key], ours, tokens), ours.shape):
                    pairs.append((found.values, ours[found.region]))
        return agreement(pairs)

    def _note_narrow_values(self, key: str) -> None:
        is_assumed = self.terms.arithmetic is None and self.judge.arithmetic.name == FLOAT32.name
        if (
            is_assumed
            and key in self.tensors
            and not is_choices(key)
            and (narrow := _narrower_dtype(self.tensors[key]))
        ):
            advice = f"if the port computes in that, state it with --arithmetic {narrow}"
            self.notes.append(f"its values all fit {narrow}; {advice}")

    def _coarser_arithmetic(self) -> Arithmetic | None:
        def lines_in(arithmetic: Arithmetic) -> list[Line]:
            judge = replace(self.judge, arithmetic=arithmetic, notes=[], turns=dict(self.judge.turns))
            try:
                return (judge.by_replay(self.model) if self.model else judge.end_to_end()).lines
            except RefzooError:  # The golden records no noise for it.
                return []

        return coarser_arithmetic(self.judge.arithmetic, self.finding.lines, self.golden.about.model.is_gguf, lines_in)

    def _with_absolute_positions(self, line: Line) -> Line:
        line = line.copy()
        start = self.golden.about.inputs.start_of(line["name"])
        if "position" in line:
            line["position"] += start
        if (first := line.get("from_position")) is not None:
            line["from_position"] = first + start
        return line

    def _at_absolute_position(self, flip: Flip) -> Flip:
        flip = flip.copy()
        flip["position"] += self.golden.about.inputs.start_of(flip["name"])
        return flip


def _floating(values: Tensor) -> Tensor:
    return values if values.is_floating_point() and values.itemsize > 1 else values.float()


def _stored_arithmetic(tensors: Mapping[str, Tensor]) -> Arithmetic:
    """The arithmetic of most tensors; on a tie, the coarsest."""
    counts = Counter(torch.float32 if values.dtype == torch.float64 else values.dtype for values in tensors.values())
    coarsest_first = (BFLOAT16, FLOAT16, FLOAT32)
    return max(coarsest_first, key=lambda arithmetic: counts[arithmetic.dtype])


def _narrower_dtype(values: Tensor) -> str | None:
    """A 16-bit type that holds every value exactly. Zeros fit any type, and show nothing."""
    if not values.any():
        return None
    for arithmetic in (BFLOAT16, FLOAT16):
        rounded = values.to(arithmetic.dtype).to(values.dtype)
        if torch.equal(rounded, values):
            return arithmetic.name
    return None
