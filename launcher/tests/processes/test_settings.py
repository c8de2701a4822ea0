"""Each flag reaches the child that reads it."""

import json

from text_generation_launcher.flags.parser import parse_flags
from text_generation_launcher.model.chat_template import ChatTemplates
from text_generation_launcher.processes.settings import router_settings, shard_settings

LINE = "--model-id a/b --num-shard 2 --shard-threads 3 --max-images 5 --warper a=m:A --api-key hunter2"


def test_flags_survive_the_pipe_and_the_key_goes_to_the_router_alone():
    flags = parse_flags(LINE.split(), {})
    sent = (
        router_settings(flags, "private", 3, None, ChatTemplates()),
        shard_settings(flags, "private", 1, "", "", None, ChatTemplates()),
    )
    router, shard = (type(each)(**json.loads(each.encode())) for each in sent)
    assert (router.num_shard, router.max_images, router.api_key) == (2, 5, "hunter2")
    assert (shard.num_shard, shard.shard_threads, shard.warper) == (2, 3, [["a", "m:A"]])
    assert "hunter2" not in repr(router) and b"hunter2" not in shard.encode()
