"""Other servers' spellings change the answer itself."""

import json
import re

from openai_routes import chat, complete, templated, user

PROMPT = "The capital of France is"


def test_constraints_in_other_spellings_are_enforced(server):
    for fields in (
        {"regex": "grade [A-F]"},
        {"grammar": 'root ::= "grade " [A-F]'},
        {"response_format": {"type": "grammar", "grammar": 'root ::= "grade " [A-F]'}},
        {"structured_outputs": {"choice": ["grade A", "grade B"]}},
    ):
        assert re.fullmatch("grade [A-F]", chat(server, "Hi", max_tokens=9, **fields)["message"]["content"])
    assert server.generate(PROMPT, format={"const": [7]}, n_predict=9)["generated_text"] == "[7]"


def test_bad_words_and_kept_stop_strings(server):
    assert complete(server, PROMPT, stop="Paris", top_k=-1)["text"] == " "
    assert complete(server, PROMPT, stop="Paris", include_stop_str_in_output=True)["text"] == " Paris"
    assert server.generate(PROMPT, stop="Paris", include_stop_str_in_output=False)["generated_text"] == " "
    assert "Paris" not in complete(server, PROMPT, bad_words=["Paris"], dry_multiplier=0.8)["text"]


def test_tokens_leave_out_a_stop_string_that_the_text_leaves_out(server):
    for stop, text in [("Paris", " "), (" Paris", ""), ("is.", " Par")]:
        fields = {"stop": stop, "include_stop_str_in_output": False, "max_new_tokens": 9}
        answer, events = server.generate(PROMPT, **fields), list(server.stream(PROMPT, **fields))
        assert answer["generated_text"] == events[-1]["generated_text"] == text
        assert "".join(token["text"] for token in answer["details"]["tokens"]) == text
        assert [(event["index"], event["token"]["text"]) for event in events] == [(1, text)]


def test_a_tools_input_schema_is_enforced(server):
    schema = {"type": "object", "properties": {"degrees": {"const": 181}}, "required": ["degrees"]}
    tools = [{"type": "function", "function": {"name": "set_oven", "input_schema": schema}}]
    choice = chat(server, "Heat the oven.", tools=tools, tool_choice="set_oven", max_tokens=60)
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"degrees": 181}


def test_an_exported_schema_has_one_reading_on_every_route(server):
    degrees = {"type": "INT", "const": 181, "required": True, "items": None, "anyOf": []}
    schema = {"type": "dict", "properties": {"rack": {"$ref": "#/$defs/Rack"}, "degrees": degrees}}
    wanted, tools = '{"degrees": 181}', [{"name": "set_oven", "parameters": schema}]
    answer = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "max_tokens": 40}
    assert chat(server, "Hi", **answer)["message"]["content"] == wanted
    assert complete(server, PROMPT, guided_json=json.dumps(schema), max_tokens=40)["text"] == wanted
    vertex = server.http.post("/vertex", json={"instances": [{"inputs": PROMPT, "parameters": answer}]})
    assert vertex.json()["predictions"] == [wanted]
    assert wanted in server.generate(PROMPT, tools=tools, tool_choice="set_oven")["generated_text"]
    for fields in (answer, {"tools": tools}):
        prompt = templated(server, user("Hi"), **fields)
        assert "{degrees: 181}" in prompt and "rack" not in prompt.lower()


def test_generate_streams_and_lists_top_tokens_when_asked(server):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 1, "top_n_tokens": 2}}
    assert len(server.http.post("/generate", json=body).json()["details"]["top_tokens"][0]) == 2
    assert server.http.post("/generate", json=body | {"stream": True}).text.startswith("data:")
