"""A merge that does not fit the vocabulary is refused, whichever of its tokens is missing."""

import pytest

import refzoo
from refzoo.loaders.tokenizers.tokenizer_gguf import PRE_TOKENIZERS, byte_level_backend


@pytest.mark.parametrize("merge", [("a", "cc"), ("ac", "c"), ("b", "a"), ("ab", "ab"), ("ab",), ("a", "", "b")])
def test_a_misfit_is_refused_without_a_panic(merge, capfd):
    with pytest.raises(refzoo.RefzooError, match=r"does not fit the vocabulary.*tokenizer="):
        byte_level_backend({"a": 0, "b": 1, "ab": 2, "acc": 3}, [("a", "b"), merge], PRE_TOKENIZERS["qwen2"])
    assert not capfd.readouterr().err
