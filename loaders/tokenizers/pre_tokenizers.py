"""How llama.cpp splits a text into words before byte-level BPE, for each value of `tokenizer.ggml.pre`."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...] = ()  # Each one splits further what those before it left. With none, GPT-2's is used.
    lone_digits: bool = False
    nfc: bool = False
    ignore_merges: bool = False  # A word that is in the vocabulary is one token.
    add_bos: bool = False
    mask_takes_space: bool = False  # <mask> swallows the space before it.

    def build(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.lone_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.patterns))
        return pre_tokenizers.Sequence(steps)

    def describes(self, document: dict[str, Any]) -> bool:
        """Whether a tokenizer.json splits its text in just this way."""
        same_steps = _steps(json.loads(self.build().__getstate__())) == _steps(document["pre_tokenizer"])
        return same_steps and self.ignore_merges == document["model"]["ignore_merges"]


def _steps(described: dict[str, Any] | None) -> list[dict[str, Any]]:
    steps = described.get("pretokenizers", [described]) if described else []
    return [{key: value for key, value in step.items() if key != "trim_offsets"} for step in steps]


def _any_of(code_points: str) -> str:
    """A character class for hexadecimal ranges. llama.cpp never finds white space in such a class."""
    ranges = re.sub(r"[0-9A-F]+", r"\\x{\g<0>}", code_points).replace(" ", "")
    return rf"[{ranges}&&\S]"


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes along one space or sign before it.
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2_WORDS = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS, _SPACES])
_LLAMA3_WORDS = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS, _SPACES])
_QWEN35_WORDS = "|".join([_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_DEEPSEEK_CASED_LETTER = _any_of(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A 38C 38E-3A1 "
    "3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B 1D6B-1D77 "
    "1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE "
    "1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 "
    "2126 2128 212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 "
    "A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A "
    "10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943 "
)
_DEEPSEEK_SIGN = _any_of("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002")
_DEEPSEEK_ASIAN = _any_of("800-9FA5 AC00-D7FF")


def _tekken(upper: str, lower: str) -> PreTokenizer:
    """Mistral's words also end where lower case turns to upper."""
    words = [f"{_LEAD}{upper}*{lower}+", f"{_LEAD}{upper}+{lower}*"]
    pattern = "|".join([*words, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])
    return PreTokenizer((pattern,), ignore_merges=True, add_bos=True)


# llama.cpp knows the case of ASCII letters only, so it splits a few words otherwise than Mistral's own files do.
_TEKKEN = _tekken(upper=r"[\p{L}\p{M}&&[^a-z]]", lower=r"[\p{L}\p{M}&&[^A-Z]]")
_PUBLISHED_TEKKEN = _tekken(upper=r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", lower=r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]")
_QWEN2 = PreTokenizer((_QWEN2_WORDS,))
_LLAMA3 = PreTokenizer((_LLAMA3_WORDS,))

# The first name that describes a tokenizer is the one that a new GGUF gets.
_NAMES = {
    replace(_QWEN2, nfc=True): "qwen2 deepseek-r1-qwen",
    _QWEN2: "kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2",
    PreTokenizer((_QWEN35_WORDS,), nfc=True): "qwen35",
    replace(_LLAMA3, ignore_merges=True, add_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2"
    ),
    replace(_LLAMA3, ignore_merges=True): "glm4 glm5",
    _LLAMA3: "smaug-bpe dbrx chatglm-bpe",
    PreTokenizer(lone_digits=True): "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
    PreTokenizer(): (
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum modern-bert exaone4 "
        "roberta-bpe jina-es jina-de jina-v1-en"
    ),
    PreTokenizer(mask_takes_space=True): "jina-v2-es jina-v2-de jina-v2-code",
    _TEKKEN: "tekken pixtral",
    PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_CASED_LETTER}+",
            rf"\s?{_DEEPSEEK_SIGN}+",
            r"\s+\z",
            f"{_DEEPSEEK_ASIAN}+",
            r"\p{N}+",
        )
    ): "deepseek-llm",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", f"{_DEEPSEEK_ASIAN}+", r"\p{N}")): "deepseek-coder",
    PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}")): "default",
}
PRE_TOKENIZERS = {name: pre for pre, names in _NAMES.items() for name in names.split()}


def exact_name(document: dict[str, Any], preferred: str | None = None) -> str | None:
    """The name that stands for a tokenizer.json's way of splitting, if there is one."""
    names = [preferred, *PRE_TOKENIZERS] if preferred in PRE_TOKENIZERS else list(PRE_TOKENIZERS)
    return next((name for name in names if name and PRE_TOKENIZERS[name].describes(document)), None)


def nearest_name(document: dict[str, Any]) -> str:
    """The name for a tokenizer.json that has no exact one."""
    return "tekken" if _PUBLISHED_TEKKEN.describes(document) else "default"
