"""What a model's folder says beside its weights takes effect."""

import json

import pytest
from openai_routes import complete, templated, user
from serving import Server, token_ids
from tiny_server_model import save_server_model

OWN = {"temperature": 0.6, "top_k": 3, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.5}
WITH_TOOLS = """Tools: {{ tools | tojson }}
{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}
<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}{% endfor %}"""
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


@pytest.fixture(scope="module")
def opinionated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opinionated")
    save_server_model(folder, positions=256)
    (folder / "generation_config.json").write_text(json.dumps(OWN | {"presence_penalty": "high"}))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    with Server(folder) as running:
        yield running


def test_the_generation_config_fills_in_sampled_requests_only(opinionated):
    def tokens(**parameters):
        answer = opinionated.generate("Once upon", seed=1, max_new_tokens=8, top_n_tokens=9, **parameters)
        return token_ids(answer), answer["details"]["top_tokens"]

    assert tokens(do_sample=True) == tokens(**OWN)
    assert tokens(temperature=2) == tokens(**OWN | {"temperature": 2}) != tokens(**OWN)
    assert len(tokens(do_sample=True)[1][0]) <= 3 < len(tokens(do_sample=True, **NEUTRAL)[1][0])
    assert tokens() == tokens(**NEUTRAL) == tokens(temperature=0)

    def text(**fields):
        return complete(opinionated, "Once upon", **{"seed": 1, "temperature": None} | fields)["text"]

    assert text() == text(**OWN) != text(**NEUTRAL)
    assert "`presence_penalty` of 'high' is not valid" in opinionated.log


def test_an_additional_template_is_used(opinionated):
    assert templated(opinionated, user("Hi"), tools=[{"function": {"name": "f"}}]).startswith("Tools: [")
