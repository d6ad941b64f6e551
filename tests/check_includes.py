"""Fails if a C or CUDA file includes a header from a folder that it may not depend on.

config <- kvcache <- scheduler <- engine <- server
config <- kernels <--------------- engine
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

MAY_INCLUDE = {
    "config": {"config"},
    "kvcache": {"config", "kvcache"},
    "scheduler": {"config", "kvcache", "scheduler"},
    "kernels": {"config", "kernels"},
    "engine": {"config", "kvcache", "scheduler", "kernels", "engine"},
    "server": {"config", "engine", "server"},
}
MAY_INCLUDE["tests"] = {*MAY_INCLUDE, "tests"}
INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')


def faults(path: Path) -> Iterator[str]:
    """`path` is relative to the repository's root."""
    folder = path.parts[0]
    for number, line in enumerate(path.read_text().splitlines(), start=1):
        if match := INCLUDE.match(line):
            bracket, header = match.groups()
            parts = header.split("/")
            if ".." in parts or (bracket == '"' and parts[0] not in MAY_INCLUDE):
                yield f"{path}:{number}: write {header} from the repository's root"
            elif parts[0] in MAY_INCLUDE and parts[0] not in MAY_INCLUDE[folder]:
                yield f"{path}:{number}: {folder}/ may not include {header}"


if __name__ == "__main__":
    found = [fault for name in sys.argv[1:] for fault in faults(Path(name))]
    sys.exit("\n".join(found) or 0)
