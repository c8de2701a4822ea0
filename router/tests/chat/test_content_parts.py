"""How images reach a chat template."""

import asyncio
import json

import pytest
from tiny_vision import TEMPLATE, byte_tokenizer

from text_generation_router.chat.content_parts import IMAGE_MARK
from text_generation_router.chat.model import ChatModel, Conversation
from text_generation_router.text.tokenizer import Tokenizer
from text_generation_server.models.tokenizer import load_tokenizer

STRINGS = "{% for m in messages %}{{ m.role + ': ' + m.content }}|{% endfor %}"
MESSAGES = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": f"a{IMAGE_MARK}b"}]


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """The tokenizer has one template, and the processor another."""
    folder, tokenizer = tmp_path_factory.mktemp("tokenizer"), byte_tokenizer()
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text("{}")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": STRINGS}))
    return load_tokenizer(folder, len(tokenizer), False, takes_images=True)[2]


def render(described, template, image_token="<image>"):
    model = ChatModel({"default": template}, {"bos_token": "<s>"}, Tokenizer(described, 1), image_token)
    prompt = asyncio.run(model.prompt(lambda: Conversation(MESSAGES)))
    return prompt.text, model.adds_special(prompt)


def test_the_processors_template_comes_first(described):
    assert described.chat_templates == {"default": STRINGS}


def test_a_template_gets_parts_or_strings_as_it_needs(described):
    end = "<end_of_utterance>"
    assert render(described, TEMPLATE)[0] == f"system: Be brief{end}user: <image>\nab{end}assistant:"
    assert render(described, STRINGS)[0] == "system: Be brief|user: a<image>b|"


def test_bos_is_added_only_where_a_vision_template_leaves_it_out(described):
    assert render(described, STRINGS)[1]
    assert not render(described, "{{ bos_token }}" + STRINGS)[1]
    assert not render(described, STRINGS, image_token="")[1]
