"""The command line."""

import argparse
import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

from ._folder import write_models
from ._repository import SUFFIXES, models


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="text-generation-server triton",
        description="Writes models for Triton Inference Server that front a running server.",
        epilog="If the server has an API key, set TEXT_GENERATION_API_KEY in Triton's environment.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a model repository, new or existing")
    parser.add_argument(
        "--url",
        type=_url,
        default="http://127.0.0.1:3000",
        help="the server, as Triton reaches it (default: %(default)s)",
    )
    parser.add_argument(
        "--name",
        type=_name,
        default="text_generation",
        help="the models are NAME, NAME_bls, NAME_ensemble and its step NAME_relay (default: %(default)s)",
    )
    parser.add_argument(
        "--max-concurrent-requests",
        type=_count,
        default=256,
        metavar="N",
        help="further ones are refused; each costs a thread and a connection (default: %(default)s)",
    )
    parser.add_argument(
        "--bls-instances",
        type=_count,
        default=16,
        metavar="N",
        help="requests that NAME_bls runs at once, each in a process; others wait (default: %(default)s)",
    )
    parser.add_argument(
        "--share-cache",
        action="store_true",
        help="let requests without a `cache_salt` reuse each other's work, if all callers trust each other",
    )
    given = parser.parse_args(arguments)
    written = models(
        given.name, given.url, given.max_concurrent_requests, given.bls_instances, given.share_cache
    )
    try:
        write_models(given.folder, written)
    except OSError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {', '.join(written)} to {given.folder}")
    print("Start Triton with --http-restricted-api=inference:key=SECRET, or any web page can call them")
    return 0


def _url(text: str) -> str:
    """No refusal repeats the URL, which may hold a secret."""
    if "@" in text:
        raise argparse.ArgumentTypeError(
            "credentials would be written to the repository; set TEXT_GENERATION_API_KEY for Triton instead"
        )
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[\w.~%:/\[\]!$&'()*+,;=-]+", text, re.ASCII):
        raise argparse.ArgumentTypeError("expected http[s]://HOST[:PORT][/PATH], in ASCII")
    return text.rstrip("/")


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", text, re.ASCII):
        raise argparse.ArgumentTypeError(
            "expected up to 64 letters, digits and `_.-`, with neither `.` nor `-` first"
        )
    if text.endswith(SUFFIXES):
        raise argparse.ArgumentTypeError(
            f"choose an ending other than {', '.join(SUFFIXES)}, or it may replace a model of another name"
        )
    return text


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError("expected a whole number above 0")
    return int(text)
