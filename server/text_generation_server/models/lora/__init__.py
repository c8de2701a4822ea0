"""Reads LoRA adapters as peft saves them, and refuses those that can't be applied exactly."""
