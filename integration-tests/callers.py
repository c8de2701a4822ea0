"""Several callers on one machine, by their addresses on loopback."""

import random

import httpx

CHAT = "/v1/chat/completions"


def client_at(url, address):
    transport = httpx.HTTPTransport(local_address=address, verify=False)
    return httpx.Client(base_url=url, transport=transport, timeout=120, trust_env=False)


def fresh_chat():
    """Of over 64 tokens. Only the template's start can be in a cache."""
    content = " ".join(str(random.SystemRandom().randrange(100, 1000)) for _ in range(24))
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


def cached_tokens(url, chat, address, headers=None, salt=None):
    with client_at(url, address) as client:
        response = client.post(CHAT, json=chat | {"cache_salt": salt}, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
