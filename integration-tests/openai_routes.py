"""Calls the /v1 routes over plain HTTP, and checks the frame of every answer."""

import json

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def user(text):
    return [{"role": "user", "content": text}]


def ask(server, route, **body):
    """Greedy and short, unless the body says otherwise."""
    response = server.http.post(route, json={"temperature": 0, "max_tokens": 4} | body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    assert response.headers["content-type"] == "text/event-stream"
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
    return chunks


def choices(server, route, **body):
    """A stream's chunks are joined into the form of a whole answer, as a client would join them."""
    answer = ask(server, route, **body)
    if not body.get("stream"):
        return answer["choices"]
    joined = {}
    for choice in (choice for chunk in answer for choice in chunk["choices"]):
        so_far = joined.setdefault(choice["index"], {})
        assert so_far.get("finish_reason") is None
        _merge(so_far, {"message" if key == "delta" else key: value for key, value in choice.items()})
    return [joined[index] for index in range(len(joined))]


def chat(server, messages, **body):
    (choice,) = choices(
        server, CHAT, messages=user(messages) if isinstance(messages, str) else messages, **body
    )
    return choice


def complete(server, prompt, **body):
    (choice,) = choices(server, COMPLETIONS, prompt=prompt, **body)
    return choice


def templated(server, messages, **body):
    response = server.http.post("/chat_tokenize", json={"messages": messages, **body})
    assert response.status_code == 200, response.text
    return response.json()["templated_text"]


def _merge(whole, piece):
    for key, value in piece.items():
        if key == "tool_calls":
            calls = whole.setdefault(key, [])
            for call in value:
                if call["index"] == len(calls):
                    calls.append({})
                _merge(calls[call["index"]], {k: v for k, v in call.items() if k != "index"})
        elif whole.get(key) is None:
            whole[key] = value
        elif isinstance(value, dict):
            _merge(whole[key], value)
        elif isinstance(value, str | list):
            whole[key] += value
