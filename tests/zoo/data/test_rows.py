"""A row reaches the model as its writer meant it, or is refused."""

import re
from functools import cache

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import refzoo
from helpers import noise
from refzoo import RefzooError
from training_data import write_lines

pytestmark = pytest.mark.filterwarnings("ignore")
USER = {"role": "user", "content": "go"}
REPLY = {"role": "assistant", "content": "gone"}


@cache
def language_model():
    model = refzoo.tiny_model("qwen3")
    model.tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{% endif %}"
    )
    return model


def seen(data, purpose="train", **options):
    model = language_model()
    examples = refzoo.training_task(model, **options).read(data, purpose)
    return [re.sub(r"<\|im_\w+\|>", "", model.tokenizer.decode(example.ids)) for example in examples]


@pytest.mark.parametrize(
    "content",
    [
        "message,type\nHello,image\nSee you,text\nBye,audio\n",
        "word\napple\n\ntext\nzebra\n",
        ",word\n0,text\n1,zebra\n",
    ],
)
def test_a_data_row_is_never_the_header(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(RefzooError, match=r"a\.csv: the header could be line 1.*--column"):
        seen(tmp_path / "a.csv")


def test_a_title_may_stand_above_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("Notes;\n;\nid;Text\n1;It is\n;\n2;It was\n")
    assert seen(tmp_path / "a.csv") == ["It is", "It was"]


def test_two_columns_of_one_name_are_refused_where_that_name_is_read(tmp_path):
    def containers(names):
        frame = pd.DataFrame([["It is", "It was", "It will"]], columns=names)
        frame.to_csv(tmp_path / "a.csv")
        parquet.write_table(pa.table([[cell] for cell in frame.iloc[0]], names=names), tmp_path / "a.parquet")
        return frame, tmp_path / "a.csv", tmp_path / "a.parquet"

    for second in ("text", "Text"):
        for data in containers(["text", second, "note"]):
            with pytest.raises(RefzooError, match="two columns are named text"):
                seen(data)
    for data in containers(["text", "note", "note"]):
        assert seen(data) == ["It is"]


def test_the_format_is_that_of_the_suffix_or_the_option(tmp_path):
    (tmp_path / "a.txt").write_text("id\ttext\n1\tIt is\n")
    with pytest.raises(RefzooError, match="looks like a table's header; give --format"):
        seen(tmp_path / "a.txt")
    assert seen(tmp_path / "a.txt", format="tsv") == ["It is"]
    assert seen(tmp_path / "a.txt", format="text") == ["id\ttext\n1\tIt is\n"]
    assert seen(write_lines(tmp_path / "a.json", [{"text": "It is"}, {"text": "It was"}])) == ["It is", "It was"]


def calls(*arguments):
    replies = (REPLY | {"tool_calls": [{"function": {"name": "f", "arguments": one}}]} for one in arguments)
    return [{"messages": [USER, reply]} for reply in replies]


def typed_tables(rows, folder):
    pd.DataFrame(rows).to_parquet(folder / "a.parquet")
    dataset = datasets.Dataset(parquet.read_table(folder / "a.parquet"))
    return folder / "a.parquet", dataset, pd.read_parquet(folder / "a.parquet"), pd.DataFrame(dataset.to_list())


def test_a_tool_call_gains_no_arguments_from_arrow(tmp_path):
    rows = calls({"city": "Paris"}, {"sizes": [1, 2], "share": 0.5})
    for data in typed_tables(rows, tmp_path):
        assert seen(data) == seen(rows)


def test_an_integer_stays_one_or_is_refused(tmp_path):
    rows = calls({"city": "Paris"}, {"count": 3})
    path, dataset, widened, _ = typed_tables(rows, tmp_path)
    assert seen(path) == seen(dataset) == seen(rows)
    with pytest.raises(RefzooError, match=r"count is 3\.0.*JSON Lines"):
        seen(widened)
    for data in typed_tables(calls({"count": 2.5}, {"count": 3}), tmp_path):
        with pytest.raises(RefzooError, match=r"row 2: messages: count is 3\.0"):
            seen(data)


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"system": "Be brief", "prompt": "Hi", "completion": " there"}, "system"),
        ({"text": "An article.", "output": "article"}, "output"),
        ({"instruction": "Sum", "text": "Sum an article.", "output": "Short."}, "output"),
        ({"context": "An article.", "messages": [USER, REPLY]}, "context"),
        ({"prompt": "Another", "messages": [USER, REPLY]}, "prompt"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused_until_it_is_left_out(row, field):
    with pytest.raises(RefzooError, match=f"its {field} would not be used.*--column {field}="):
        seen([row])
    assert seen([row], columns={field: None}) == seen([{key: row[key] for key in row if key != field}])


def test_a_field_that_repeats_another_is_passed_over():
    assert seen([{"instruction": "Add", "input": "", "output": "4", "text": "Add: 4"}]) == ["Add: 4"]
    assert seen([{"prompt": "go", "messages": [USER, REPLY]}]) == seen([{"messages": [USER, REPLY]}])


def test_dollys_context_follows_its_instruction():
    row = {"instruction": "Sum up", "context": "A tale.", "response": "Short.", "category": "summary"}
    assert seen([row]) == seen([row], columns={"output": "response"}) == ["Sum up\n\nA tale.Short."]


def test_splits_are_not_mixed():
    rows = [{"text": "It is", "split": "train"}, {"text": "It was", "split": "test"}]
    with pytest.raises(RefzooError, match="row 2: its split is 'test'"):
        seen(rows)
    with pytest.raises(RefzooError, match="the splits test, train"):
        seen(rows, "evaluate")
    assert seen(rows[1:], "evaluate") == ["It was"]
    assert seen(rows, columns={"split": None}) == ["It is", "It was"]


def test_a_misspelt_column_and_a_missing_completion_are_refused():
    with pytest.raises(RefzooError, match="there is no column clean_txt"):
        seen([{"text": "It is", "clean_text": "It was"}], columns={"text": "clean_txt"})
    with pytest.raises(RefzooError, match="a column is given for txet"):
        seen([{"text": "It is", "body": "It was"}], columns={"txet": "body"})
    with pytest.raises(RefzooError, match=r"lack the completion.*first in row 2"):
        seen([{"text": "2+2=", "completion": "4"}, {"text": "3+3=", "completion": None}])


@pytest.mark.parametrize("key", [{"function_call": {"name": "f"}}, {"loss": False}, {"weight": 0.5}])
def test_a_key_of_a_message_that_would_change_the_result_is_refused(key):
    with pytest.raises(RefzooError, match=f"a message's {next(iter(key))} .* would not be used"):
        seen([{"messages": [USER, REPLY | key]}])


def test_words_for_no_are_names_where_the_question_is_not_yes_or_no():
    task = refzoo.training_task(refzoo.tiny_model("decision2"), question="Which country?")
    with pytest.raises(RefzooError, match="'NO' and 'no' differ only in spelling"):
        task.read([{"text": "It is", "label": label} for label in ("no", "NO", "se")])


def test_a_pair_of_texts_is_not_classified_by_its_first():
    task = refzoo.training_task(refzoo.tiny_model("classifier"))
    with pytest.raises(RefzooError, match="its text_pair would not be used"):
        task.read([{"text": "It is", "text_pair": "It was", "label": 0}])


def test_speech_needs_its_language_and_a_whole_clip():
    model = refzoo.tiny_model("cohere_asr")
    row = {"audio": noise(16_000), "text": "Es ist"}
    with pytest.raises(RefzooError, match="--language"):
        refzoo.training_task(model).read([row])
    task = refzoo.training_task(model, language="de")
    whole = [row, row | {"duration": 1.0, "offset": 0}, row | {"start": 7, "end": 8}, row | {"language": "fr"}]
    assert [example.options[0] for example in task.read(whole)] == ["de", "de", "de", "fr"]
    assert task.read([row])[0].ids[: len(model.prompt_ids("de"))] == model.prompt_ids("de")
    for part in ({"offset": 0.5}, {"duration": 0.5}, {"offset": 0.25, "duration": 0.5}, {"start": 0, "end": 0.5}):
        with pytest.raises(RefzooError, match="not of the whole clip"):
            task.read([row | part])
