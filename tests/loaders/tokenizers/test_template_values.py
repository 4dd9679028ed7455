"""Objects that are not data reach a chat template as if Jinja ran in this process."""

import enum
import itertools
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import NamedTuple
from uuid import UUID

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from refzoo import RefzooError
from refzoo.loaders.tokenizers import chat_template
from refzoo.tiny_models import tiny_model

DAY = date(2026, 3, 1)
HI = {"role": "user", "content": "Hi"}


class Unit(enum.Enum):
    METRES = "m"


class Place(NamedTuple):
    city: str
    since: int


@dataclass
class Person:
    name: str

    @property
    def initial(self):
        return self.name[0]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_model("llama").tokenizer


def prompt(tokenizer, template, message=HI, **options):
    tokenizer.chat_template = template
    return tokenizer.chat_prompt([message], **options)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{{ messages[0].content }}", object()),
        ("{{ x }} {{ [x] }} {{ 'On ' ~ x }} {{ x.year + 1 }} {{ x.strftime('%d %b') }} {{ '{:%y}'.format(x) }}", DAY),
        ("{{ messages[0].extra.date().isoformat() }} {{ x.absent is defined }}", datetime(2026, 3, 1, 12)),
        ("{{ x[0] + x[1] }} {{ x[0] - x[0] }} {{ x[0] < x[0] + x[1] }} {{ x[0] != 1 }}", [DAY, timedelta(1)]),
        ("{{ x | float }} {{ 1 - x }} {{ 'yes' if x - x else 'no' }} {{ x is iterable }}", Decimal("0.5")),
        ("{{ x | join(' ') }}", [UUID(int=1), PurePosixPath("a/b"), b"c", Unit.METRES, {1}, 1j]),
        ("{{ x | list }} {{ x | length }} {{ 2 in x }} {{ x[1:] }} {{ x[9] is defined }}", range(3)),
        ("{% for key, item in x %}{{ key }} {{ item.day }}{% endfor %}", {"a": DAY}.items()),
        ("{{ x.city }} {{ x[1] }} {{ x | tojson }}", Place("Oslo", 1048)),
        ("{{ x }} {{ x.initial }}", Person("Ann")),
        ("{{ x.unit.value }} {{ x['unit'].name }} {{ x._own is defined }}", SimpleNamespace(unit=Unit.METRES, _own=1)),
        ("{{ x('%Y') }} {{ x(form='%d') }}", lambda form: DAY.strftime(form)),
        ("{{ x.gi_frame is defined }}", (number for number in ())),
    ],
)
def test_as_in_jinjas_own_sandbox(tokenizer, template, value):
    message = HI | {"extra": value}
    expected = ImmutableSandboxedEnvironment().from_string(template).render(messages=[message], x=value)
    assert prompt(tokenizer, template, message, x=value) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ x | tojson }}", r"JSON cannot hold datetime\.date"),
        ("{{ x.replace(month=13) }}", "ValueError: month must be"),
        ("{{ x.__class__.today() }}", "unsafe"),
    ],
)
def test_a_failure_is_named_and_the_next_template_renders(tokenizer, template, cause):
    with pytest.raises(RefzooError, match=cause):
        prompt(tokenizer, template, x=DAY)
    assert prompt(tokenizer, "{{ x }}", x=DAY) == "2026-03-01"


def test_a_template_reads_an_object_but_does_not_act_through_it(tokenizer, tmp_path):
    assert prompt(tokenizer, "{{ x.name }}", x=tmp_path / "note") == "note"
    with pytest.raises(RefzooError, match="may not call"):
        prompt(tokenizer, "{{ x.write_text('Hi') }}", x=tmp_path / "note")
    assert list(tmp_path.iterdir()) == []


def test_questions_count_towards_the_limit(tokenizer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(chat_template, "BASE_SECONDS", 0.1)
        with pytest.raises(RefzooError, match="still at work"):
            prompt(
                tokenizer, "{% for _ in x %}{{ work() }}{% endfor %}", x=itertools.count(), work=lambda: 9**99_999 % 2
            )
    assert prompt(tokenizer, "{{ x }}", x=DAY) == "2026-03-01"
