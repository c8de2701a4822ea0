"""Asks TensorRT-LLM for a date. It needs a GPU. Usage: python with_tensorrt_llm.py MODEL"""

import sys

from tensorrt_llm import LLM, SamplingParams
from transformers import AutoTokenizer

from text_generation_server.integrations.tensorrt_llm import GrammarLogitsProcessor

if __name__ == "__main__":  # the engine's workers import this file
    date = {"type": "regex", "value": r" \d{4}-\d\d-\d\d"}
    processor = GrammarLogitsProcessor(date, AutoTokenizer.from_pretrained(sys.argv[1]), max_tokens=16)
    llm = LLM(sys.argv[1], disable_overlap_scheduler=True)
    sampling = SamplingParams(max_tokens=16, logits_processor=processor)
    print(llm.generate("Ada Lovelace was born on", sampling).outputs[0].text)
