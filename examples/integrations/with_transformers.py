"""Fills in a pydantic model with a transformers pipeline. Usage: python with_transformers.py [MODEL]"""

import sys

from pydantic import BaseModel, Field
from transformers import pipeline

from text_generation_server.integrations.transformers import GrammarLogitsProcessor


class Person(BaseModel):
    name: str
    birth_year: int = Field(ge=1000, le=2100)


generate = pipeline("text-generation", sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct")
processor = GrammarLogitsProcessor(Person, generate.tokenizer, max_new_tokens=32)
chat = [{"role": "user", "content": "Ada Lovelace was born in 1815. Give her name and birth_year as JSON."}]
(output,) = generate(chat, logits_processor=[processor], max_new_tokens=32, do_sample=False)
print(repr(Person.model_validate_json(output["generated_text"][-1]["content"])))
