"""TGI's own routes. Those that also take a chat hand it to OpenAI's dialect."""
