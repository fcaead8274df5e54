"""Fails on an include that goes up or sideways in layers.txt. A cycle between folders must have one such."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

TREES = ("kernels", "launcher", "plugins")
INCLUDE = re.compile(r"""\s*#\s*include\s*(["<])(.*?)[">]""")
# Made by the build, from files that are not C++.
EMBEDDED = ("configs/", "scripts/")


def read_levels(table: Path) -> dict[str, int]:
    lines = [line for line in table.read_text().splitlines() if not line.startswith("#")]
    return {folder: level for level, line in enumerate(lines) for folder in line.split()}


def objection(folder: str, header: str, levels: dict[str, int]) -> str | None:
    target = str(Path(header).parent)
    if target == folder:
        return None
    if target not in levels:
        return "is in no layer; give its path from the root"
    if folder.startswith("plugins/") and target not in ("launcher/sdk", "plugins/libs"):
        is_kernel = (folder, target) == ("plugins/libs", "kernels")
        return None if is_kernel else "is not for a plugin, which includes only launcher/sdk and plugins/libs"
    if levels[target] >= levels[folder]:
        return f"is {'above' if levels[target] > levels[folder] else 'beside'} {folder} in cmake/layers.txt"
    return None


def violations(root: Path) -> Iterator[str]:
    levels = read_levels(root / "cmake" / "layers.txt")
    for path in sorted(path for tree in TREES for path in (root / tree).rglob("*")):
        if path.suffix not in (".cpp", ".hpp", ".cu"):
            continue
        name = path.relative_to(root)
        if (folder := str(name.parent)) not in levels:
            yield f"{name}: its folder is not in cmake/layers.txt"
            continue
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            quote, header = match.groups()
            is_ours = (quote == '"' or header.split("/")[0] in TREES) and not header.startswith(EMBEDDED)
            if is_ours and (reason := objection(folder, header, levels)):
                yield f"{name}:{number}: {header} {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path())) or None)
