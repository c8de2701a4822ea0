"""How llama.cpp names the parts of a GGUF file that is split."""

import re

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def parts_of(name: str) -> list[str]:
    """The names of all the parts in order, from that of any. A file that is whole is its own only part."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[2]}.gguf" for number in range(1, int(part[2]) + 1)] or [name]
