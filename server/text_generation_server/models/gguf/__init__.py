"""Reads llama.cpp's GGUF files, and says what they hold in transformers' terms."""
