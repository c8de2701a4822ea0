"""Reads the values of flags. Each function raises ArgumentTypeError with what it expected."""

import argparse
import json
import math
import re
from collections.abc import Callable

_NAME = r"[\w.-]+"


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1", "yes", "on")


def one_of(*allowed: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in allowed:
            raise argparse.ArgumentTypeError(f"{text!r} is not supported; use {' or '.join(allowed)}")
        return text

    return parse


def number_between(low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not low < value < high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number between {low} and {high}")
        return value

    return parse


def names(text: str) -> list[str]:
    return [] if text == "none" else text.replace(",", " ").split()


def named_import(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(rf"({_NAME})\s*=\s*([\w.]+:[\w.]+)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=module:Class")
    return found[1], found[2]


def named_json(text: str) -> tuple[str, str]:
    name, _, params = (part.strip() for part in text.partition("="))
    try:
        is_object = isinstance(json.loads(params or "{}"), dict)
    except ValueError:
        is_object = False
    if not (is_object and re.fullmatch(_NAME, name)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME or NAME={{a JSON object}}")
    return name, params or "{}"
