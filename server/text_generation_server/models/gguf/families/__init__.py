"""For each architecture that is read, the settings that only it has, and what the converter does to it."""

from text_generation_server.models.gguf.families import attention, hybrid

FAMILIES = attention.FAMILIES | hybrid.FAMILIES  # by the value of general.architecture
