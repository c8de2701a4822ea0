"""The manual's table of public names agrees with the modules, which are read since most need their hosts."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def exported(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def test_the_manual_lists_exactly_what_the_public_packages_export():
    manual = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| `(text_generation_[\w.]+)` \| (.+?) \|", manual, re.M)
    found = {}
    for folder in (
        "server/text_generation_server/grammar",
        "server/text_generation_server/integrations",
        "launcher/text_generation_launcher/ray_serve",
    ):
        for path in (ROOT / folder).rglob("*.py"):
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts[1:]).removesuffix(".__init__")
            if "._" not in module and (exported(path) or path.stem != "__init__"):
                found[module] = exported(path)
    assert found and found == {module: re.findall(r"`(\w+)`", names) for module, names in rows}
