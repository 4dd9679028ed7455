"""Pre-tokenizers, end tokens and the keys that a GGUF keeps."""

import gguf
import pytest
from tokenizers import Regex, pre_tokenizers

import refzoo
from helpers import edit_gguf, edit_json
from refzoo.tiny_models import tiny_model
from vocabularies import AWKWARD, write_vocabulary


@pytest.fixture(scope="module")
def module():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    return tiny_model("llama", **sizes).module


def tokenizer_keys(path):
    fields = gguf.GGUFReader(path).fields
    return {name: field.contents() for name, field in fields.items() if name.startswith("tokenizer.")}


def end_texts(tokenizer):
    return [tokenizer.backend.id_to_token(token) for token in tokenizer.end_ids]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("tekken", "helloWorld it's 12/\n", ["hello", "World", " it", "'s", " ", "1", "2", "/\n"]),
        ("default", "it's a+b 12345", ["it", "'", "s", " a", "+", "b", " ", "123", "45"]),
        ("deepseek-llm", "a 12 中文\u3000。\n b ", ["a", " ", "12", " ", "中文", "\u3000", "。", "\n", " b", " "]),
        ("deepseek-coder", "a(b) 12\n\n", ["a", "(", "b", ")", " ", "1", "2", "\n", "\n"]),
        ("qwen35", "สวัสดี 12", ["สวัสดี", " ", "1", "2"]),
        ("smaug-bpe", "I'LL 1234", ["I", "'LL", " ", "123", "4"]),
    ],
)
def test_a_pre_tokenizer_splits_and_survives_saving(module, tmp_path, name, text, words):
    tokenizer = refzoo.load_tokenizer(write_vocabulary(tmp_path / "v.gguf", pre=name))
    folder = refzoo.LanguageModel(module, tokenizer).save(tmp_path / "folder")
    file = refzoo.load(folder).save(tmp_path / "m.gguf")
    assert tokenizer_keys(file)["tokenizer.ggml.pre"] == name
    for again in (tokenizer, refzoo.load_tokenizer(folder), refzoo.load_tokenizer(file)):
        assert [text[start:end] for _, (start, end) in again.backend.pre_tokenizer.pre_tokenize_str(text)] == words
        assert again.encode("".join(AWKWARD) + "e\u0301") == tokenizer.encode("".join(AWKWARD) + "e\u0301")


def test_a_gguf_that_names_no_pre_tokenizer_is_refused(tmp_path):
    with pytest.raises(refzoo.RefzooError, match=r"v\.gguf: .*names no pre-tokenizer.*--tokenizer"):
        refzoo.load_tokenizer(write_vocabulary(tmp_path / "v.gguf", pre=None))


@pytest.mark.parametrize(
    ("text", "keys", "is_whole"),
    [
        ("<|im_end|>", {}, True),
        ("<|fim_prefix|>", {}, True),
        ("<|fim_prefix|>", {"fim_pre_token_id": "<first>"}, False),
        ("<|im_start|>", {}, False),
    ],
)
def test_a_normal_token_is_matched_whole_where_llama_cpp_knows_its_text(tmp_path, text, keys, is_whole):
    tokenizer = refzoo.load_tokenizer(write_vocabulary(tmp_path / "v.gguf", normal=[text], **keys))
    assert tokenizer.pieces(tokenizer.encode(f"x{text}y")) == ["x", *([text] if is_whole else text), "y"]


def test_a_whole_tokenizer_json_outranks_the_label_default(module, tmp_path):
    tokenizer = tiny_model("llama").tokenizer
    steps = [pre_tokenizers.Split(Regex("h"), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    with pytest.warns(UserWarning, match="no name for this pre-tokenizer"):
        file = refzoo.LanguageModel(module, tokenizer).save(tmp_path / "m.gguf")
    assert tokenizer_keys(file)["tokenizer.ggml.pre"] == "default"
    assert refzoo.load_tokenizer(file).pieces(refzoo.load_tokenizer(file).encode(" the")) == [" t", "h", "e"]


@pytest.mark.parametrize(
    ("vocabulary", "ends"),
    [
        ({"added": ["<|end|>", "<|fim_prefix|>", "<|file_sep|>"]}, ["<|end|>", "<|file_sep|>"]),
        ({"normal": ["<end_of_turn>"]}, ["<end_of_turn>"]),
        ({"added": ["<|end|>", "<|return|>", "<|call|>"]}, ["<|return|>", "<|call|>"]),
        ({"added": ["</s>", "<|tool_response>"]}, ["<|tool_response>"]),
        ({"added": ["<|fim_pad|>", "<x>", "<y>"], "fim_pad_token_id": "<x>", "eot_token_id": "<y>"}, ["<y>", "<x>"]),
    ],
)
def test_a_gguf_ends_where_llama_cpp_does(tmp_path, vocabulary, ends):
    assert end_texts(refzoo.load_tokenizer(write_vocabulary(tmp_path / "v.gguf", **vocabulary))) == ["<last>", *ends]


def test_our_gguf_has_llama_cpps_ends_too_and_a_round_trip_adds_none(module, tmp_path):
    tokenizer = tiny_model("llama").tokenizer
    tokenizer.backend.add_special_tokens(["<|end|>"])
    file = refzoo.LanguageModel(module, tokenizer).save(tmp_path / "m.gguf")
    again = refzoo.load(refzoo.load(file).save(tmp_path / "again.gguf"))
    assert end_texts(again.tokenizer) == ["<|im_end|>", "<|endoftext|>", "<|end|>"]
    assert refzoo.load_tokenizer(again.save(tmp_path / "folder")).end_ids == tokenizer.end_ids


@pytest.mark.parametrize(
    ("turn", "ends"),
    [
        ("<|im_start|>{{ m.content }}<|im_end|>\n", ["<|im_end|>"]),
        ("{{ m.content }}\n</answer><|im_end|><|im_start|>", ["<|im_end|>"]),
        ("<|im_start|>{{ m.role }}: {{ m.content }}\n", ["<|im_start|>"]),
        ("{{ m.role }}: {{ m.content }}\n", []),
    ],
)
def test_a_base_model_also_ends_where_its_template_ends_a_turn(module, tmp_path, turn, ends):
    tokenizer = tiny_model("llama").tokenizer
    tokenizer.backend.add_tokens(["</answer>"])
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    folder = refzoo.LanguageModel(module, tokenizer).save(tmp_path / "base")
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=tokenizer.token_id("<|endoftext|>"))
    assert end_texts(refzoo.load_tokenizer(folder)) == ["<|endoftext|>", *ends]


@pytest.fixture
def foreign(module, tmp_path):
    tokenizer = tiny_model("llama").tokenizer
    file = refzoo.LanguageModel(module, tokenizer).save(tmp_path / "ours.gguf")
    types = tokenizer_keys(file)["tokenizer.ggml.token_type"]
    types[0] = int(gguf.TokenType.UNUSED)
    keys = {"eot_token_id": 7, "fim_pre_token_id": 8, "pre": "megrez", "token_type": types, "clean_spaces": True}
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return edit_gguf(file, tmp_path / "foreign.gguf", changes | {"refzoo.end_token_ids": None})


def test_a_gguf_keeps_its_tokenizer_keys(foreign, tmp_path):
    assert tokenizer_keys(refzoo.load(foreign).save(tmp_path / "m.gguf")) == tokenizer_keys(foreign)


def test_an_edited_tokenizer_names_the_keys_that_it_leaves_out(foreign, tmp_path):
    model = refzoo.load(foreign)
    model.tokenizer.backend.add_special_tokens(["<new>"])
    model.tokenizer.end_ids = model.tokenizer.end_ids[:1]
    with pytest.warns(UserWarning, match="clean_spaces is left out"):
        saved = tokenizer_keys(model.save(tmp_path / "m.gguf"))
    keys = {name.removeprefix("tokenizer.ggml."): value for name, value in saved.items()}
    assert (keys["fim_pre_token_id"], keys["pre"]) == (8, "megrez")
    assert "<new>" in keys["tokens"]
    assert keys.keys().isdisjoint({"eot_token_id", "clean_spaces"})


def test_a_replaced_tokenizer_keeps_none_of_the_files_keys(foreign, tmp_path):
    model = refzoo.load(foreign, tokenizer=tiny_model("llama").tokenizer)
    assert tokenizer_keys(model.save(tmp_path / "m.gguf")) == tokenizer_keys(tmp_path / "ours.gguf")
