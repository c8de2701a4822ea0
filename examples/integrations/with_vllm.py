"""One batch in vLLM, with a different grammar for each request. See docs/vllm.md for the installation.

python examples/integrations/with_vllm.py              # on a GPU
python examples/integrations/with_vllm.py --runner v1  # on a CPU without triton-cpu
"""

import argparse
import json
import os
from typing import Literal

from pydantic import BaseModel
from vllm import LLM, SamplingParams


class City(BaseModel):
    name: str
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


QUESTIONS = {
    "Describe the capital of France as JSON.": City,
    "In which year did people first walk on the Moon?": {"type": "regex", "value": r"\d{4}"},
    "Is the sea salty?": {"type": "choice", "value": ["Yes", "No"]},
}


def main(model: str, runner: str) -> None:
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1" if runner == "v2" else "0"
    llm = LLM(
        model,
        logits_processors=[f"text_generation_server.integrations.vllm.{runner}:GrammarLogitsProcessor"],
        max_model_len=512,
        enforce_eager=True,
    )
    outputs = llm.chat(
        [[{"role": "user", "content": question}] for question in QUESTIONS],
        [SamplingParams(max_tokens=32, extra_args={"grammar": grammar}) for grammar in QUESTIONS.values()],
    )
    print(json.dumps([output.outputs[0].text for output in outputs]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="One batch in vLLM, with a grammar for each request.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runner", choices=["v1", "v2"], default="v2", help="vLLM's model runner")
    main(**vars(parser.parse_args()))
