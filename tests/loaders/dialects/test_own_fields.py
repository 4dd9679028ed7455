"""The fields that a family adds to its config come back from both kinds of file as they were."""

from dataclasses import make_dataclass

import pytest

import refzoo
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.dialects.own_fields import own_field_keys, read_own_fields
from refzoo.loaders.families.family import TINY_SIZES
from refzoo.models import DecoderConfig


def config_with(hint, default):
    return make_dataclass("Own", [("extra", hint, default)], bases=(DecoderConfig,), frozen=True, kw_only=True)


@pytest.mark.parametrize(("hint", "default", "value"), [("int", 1, 4), (int, 0, 0), (int | None, 8, None)])
def test_a_field_is_read_by_its_type(hint, default, value):
    assert read_own_fields(config_with(hint, default), Settings({"extra": value}), {}) == {"extra": value}


def test_a_gguf_refuses_a_none_that_it_would_lose():
    assert own_field_keys(config_with(int | None, None)(**TINY_SIZES), {}) == {}
    with pytest.raises(refzoo.RefzooError, match="extra is None"):
        own_field_keys(config_with(int | None, 8)(**TINY_SIZES, extra=None), {})
