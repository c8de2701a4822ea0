"""Classifies a review in llama-cpp-python. Usage: python with_llama_cpp.py MODEL.gguf"""

import sys

from llama_cpp import Llama, LogitsProcessorList

from text_generation_server.integrations.llama_cpp import GrammarLogitsProcessor

llama = Llama(sys.argv[1], verbose=False)
processor = GrammarLogitsProcessor({"type": "choice", "value": ["positive", "negative"]}, llama)
messages = [{"role": "user", "content": "Is this review positive or negative? 'I loved every minute.'"}]
reply = llama.create_chat_completion(messages, logits_processor=LogitsProcessorList([processor]))
processor.raise_if_failed()
print(reply["choices"][0]["message"]["content"])
