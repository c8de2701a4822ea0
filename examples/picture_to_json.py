"""Turns a picture into JSON.

text-generation-launcher --model-id HuggingFaceTB/SmolVLM-256M-Instruct --hostname 127.0.0.1
python examples/picture_to_json.py photo.jpg
"""

import argparse
import base64
import json
import mimetypes
import sys
import urllib.error
import urllib.request
from pathlib import Path

COLOURS = ["black", "blue", "brown", "green", "grey", "orange", "pink", "purple", "red", "white", "yellow"]
SCHEMA = {
    "type": "object",
    "properties": {
        "main_colour": {"enum": COLOURS},
        "subject": {"type": "string", "maxLength": 60},
    },
    "required": ["main_colour", "subject"],
    "additionalProperties": False,
}


def describe(picture: Path, url: str, detail: str) -> dict[str, object]:
    kind = mimetypes.guess_type(picture)[0] or "application/octet-stream"
    data_uri = f"data:{kind};base64,{base64.b64encode(picture.read_bytes()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": data_uri, "detail": detail}},
        {"type": "text", "text": "What is the main colour of this picture, and what does it show?"},
    ]
    body = {
        "messages": [{"role": "user", "content": content}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "picture", "schema": SCHEMA}},
        "show_schema": False,  # so small a model would copy from it
        "temperature": 0,
        "max_tokens": 100,
    }
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return dict(json.loads(json.load(response)["choices"][0]["message"]["content"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Turns a picture into JSON.")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:3000")
    parser.add_argument("--detail", choices=["low", "high"], default="low", help="high reads small print")
    arguments = parser.parse_args()
    try:
        print(json.dumps(describe(arguments.picture, arguments.url, arguments.detail), ensure_ascii=False))
    except urllib.error.HTTPError as error:
        sys.exit(f"the server answers {error.code}: {error.read().decode()}")
    except OSError as error:
        sys.exit(str(error))
