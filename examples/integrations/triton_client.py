"""Streams JSON that fits a schema from Triton, through the BLS model or either of the others.

text-generation-launcher --model-id HuggingFaceTB/SmolLM2-135M-Instruct --hostname 127.0.0.1
text-generation-server triton models
tritonserver --model-repository models --http-address 127.0.0.1 --allow-grpc false --allow-metrics false \
  --http-restricted-api=inference:key=SECRET
python examples/integrations/triton_client.py --key SECRET
"""

import argparse
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 30}, "born": {"type": "integer"}},
    "required": ["name", "born"],
    "additionalProperties": False,
}


def pieces(url: str, model: str, key: str) -> Iterator[str]:
    body = {
        "text_input": "Ada Lovelace was born in 1815. The same in JSON:\n",
        "stream": True,
        "grammar": json.dumps({"type": "json", "value": SCHEMA}),  # a tensor can't hold an object
        "max_new_tokens": 60,
    }
    route = f"{url}/v2/models/{model}/generate_stream"
    request = urllib.request.Request(route, json.dumps(body).encode(), {"key": key})
    with urllib.request.urlopen(request) as response:
        for line in response:
            if line.startswith(b"data:"):
                if "error" in (event := json.loads(line.removeprefix(b"data:"))):
                    sys.exit(event["error"])
                yield event["text_output"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Streams JSON that fits a schema from Triton.")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="Triton's HTTP port")
    parser.add_argument("--model", default="text_generation_bls")
    parser.add_argument("--key", default="", help="the secret in Triton's --http-restricted-api")
    arguments = parser.parse_args()
    try:
        for piece in pieces(arguments.url, arguments.model, arguments.key):
            print(piece, end="", flush=True)
        print()
    except urllib.error.HTTPError as error:
        sys.exit(f"Triton answers {error.code}: {error.read().decode()}")
    except OSError as error:
        sys.exit(str(error))
