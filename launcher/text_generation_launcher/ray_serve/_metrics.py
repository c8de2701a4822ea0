"""Joins the replicas' metrics into one page. A scrape of any one would see its counters jump about."""

import re
from collections import defaultdict
from collections.abc import Iterable

_SAMPLE = re.compile(r"([\w:]+)(?:\{(.*)\})? (\S+)")


def join_pages(pages: Iterable[tuple[str, str]]) -> str:
    """Takes each replica's id and page. The samples of a metric must stay together, under one heading."""
    families: defaultdict[str, dict[str, None]] = defaultdict(dict)  # of lines, in order and each once
    for replica, page in pages:
        family = ""
        for line in page.split("\n"):
            if line.startswith("#"):
                family = line.split()[2]
                families[family][line] = None
            elif sample := _SAMPLE.fullmatch(line):
                name, labels, value = sample.groups()
                labels = ",".join(filter(None, [f'replica="{replica}"', labels]))
                families[family][f"{name}{{{labels}}} {value}"] = None
    return "".join(f"{line}\n" for lines in families.values() for line in lines)
