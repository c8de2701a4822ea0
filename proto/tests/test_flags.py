"""What each declaration of a flag must keep to."""

from dataclasses import fields

import pytest

from text_generation_proto.flags import FLAGS, Section
from text_generation_proto.launch import ShardSettings

DEFAULTS = {
    each.name: each.default_factory() for section in Section.__subclasses__() for each in fields(section)
}


def test_no_flag_is_declared_twice():
    assert len({flag.key for flag in FLAGS}) == len(FLAGS) > 50


@pytest.mark.parametrize("flag", [flag for flag in FLAGS if DEFAULTS[flag.key]], ids=lambda flag: flag.name)
def test_a_default_is_a_value_that_the_flag_takes(flag):
    assert flag.parse(str(DEFAULTS[flag.key])) == DEFAULTS[flag.key]


def test_no_shard_gets_a_secret_flag():
    secret = {flag.key for flag in FLAGS if flag.secret}
    assert "api_key" in secret and not secret & {each.name for each in fields(ShardSettings)}
