"""The `text-generation-server` command: tools that need no running model."""

import argparse
import importlib
import sys
from importlib.metadata import version

# Each module has `main(arguments: list[str]) -> int`, and is imported only when it is asked for.
_COMMANDS = {
    "grammar": ("text_generation_server.checker.command", "check a grammar, test a text, print samples"),
    "triton": ("text_generation_server.integrations.triton._command", "write a model repository for Triton"),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="text-generation-server",
        description="Tools. To serve a model, run text-generation-launcher.",
        allow_abbrev=False,
    )
    parser.add_argument("-V", "--version", action="version", version=f"%(prog)s {version(parser.prog)}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2]).command
    status: int = importlib.import_module(_COMMANDS[command][0]).main(sys.argv[2:])
    return status
