"""Small GGUFs whose tokenizers a test can shape."""

import gguf
import numpy as np
from tokenizers import pre_tokenizers

ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
AWKWARD = [
    "HelloWorld camelCase XMLParser ÉcoleÉté naïveTÉ ПриветМир ǅungla",
    "it's I'LL we'Re 'tis ''s 1234567 ١٢٣٤ ½²Ⅷ 3.14 $5+6<=7^8~9|0 `a` a/b//\n/c",
    "  two  spaces \t\ttabs \r\n\r\n \n lines  \n\n  end  ",
    "中文，标点。　全角！ＡＢｃ 한국어 ひらがなカタカナ สวัสดีครับ हिन्दी",
    "a\u00a0b \u2003c\u3000\u3000。\u2028d\u0085e \u1680ᚠ\u200b\u200d “quoted” … 🦙😶‍🌫️ \U00010400\U00010428",
]


def write_vocabulary(path, added=(), normal=(), **keys):
    """Any two bytes merge, so that the ids show nearly every place where a pre-tokenizer splits a word.

    A key that is a string names a token, if it ends in `_token_id`. None leaves a key out.
    """
    pairs = [(left, right) for left in ALPHABET for right in ALPHABET] if keys.pop("merging", False) else [("a", "b")]
    plain = [*ALPHABET, *map("".join, pairs), *normal]
    tokens = [*plain, "<first>", "<last>", *added]
    types = np.where(np.arange(len(tokens)) < len(plain), gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    usual = {"model": "gpt2", "pre": "qwen2", "bos_token_id": "<first>", "eos_token_id": "<last>"}
    lists = {"tokens": tokens, "token_type": types.tolist(), "merges": [" ".join(pair) for pair in pairs]}

    writer = gguf.GGUFWriter(path, "llama")
    for name, value in (usual | lists | keys).items():
        if value is not None and name.endswith("_token_id"):
            writer.add_uint32(f"tokenizer.ggml.{name}", tokens.index(value))
        elif value is not None:
            writer.add_key_value(f"tokenizer.ggml.{name}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
