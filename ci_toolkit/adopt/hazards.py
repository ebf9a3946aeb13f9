"""Finds what makes test files unsafe to run side by side: killing by name, fixed ports,
and a look at how full the GPU is.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from typing import NamedTuple

from ci_toolkit.adopt.imports import Repository, Statement

_KILLS = re.compile(r"""(?<![\w.-])(pkill|killall\w*|ray['", ]+stop|fuser['", ]+-k)(?![\w-])""")
_KILLS_IN_SOURCE = re.compile(rb"pkill|killall|ray\W+stop|fuser")
_PORT = re.compile(
    r"""(?:(?:localhost|127\.0\.0\.1|0\.0\.0\.0)(?::|["'],\s*)"""
    r"""|(?<![a-z])port["'\]]*(?:: \w+)?(?:\s*[=:,]\s*|\s+)["']?)(\d{4,5})(?![\d.])""",
    re.I,
)
_WATCHES_MEMORY = re.compile(
    rb"nvmlDeviceGet(MemoryInfo|\w*RunningProcesses)|memory\.used|query-compute-apps|showmemuse"
)
#: Most statements have none of these words, and need no closer look.
_CUE = re.compile(rb"kill|ray|fuser|(?<![a-z])port|localhost|\.0\.0\.", re.I)


class Hazards(NamedTuple):
    #: For each command that kills by name, and the place where it stands, the files that reach it.
    kills: dict[tuple[str, str], set[str]]
    #: The files that reach each port, if there are several.
    ports: dict[int, set[str]]
    #: The files that ask how much of a GPU's memory others use, and so may refuse to share it.
    watchers: set[str]
    #: For each port, the place that most of those files reach.
    places: dict[int, str]


def find_hazards(repository: Repository, files: Iterable[str]) -> Hazards:
    kills: dict[tuple[str, str], set[str]] = {}
    ports: dict[int, set[str]] = {}
    watchers: set[str] = set()
    places: dict[int, Counter[str]] = {}
    signs_in = cache(partial(_signs_in, repository))
    for file in files:
        for code in repository.reached_by(file):
            commands, own_ports, watches = signs_in(code)
            for command in commands:
                kills.setdefault((command, code.place), set()).add(file)
            for port in own_ports:
                ports.setdefault(port, set()).add(file)
                places.setdefault(port, Counter())[code.place] += 1
            if watches:
                watchers.add(file)
    shared = {
        port: users for port, users in sorted(ports.items()) if len(users) > 1 and port < 65536
    }
    return Hazards(kills, shared, watchers, {p: places[p].most_common(1)[0][0] for p in shared})


def find_kills(repository: Repository, files: Iterable[str]) -> dict[tuple[str, str], set[str]]:
    """As `Hazards.kills`. Most repositories have no such command, and need no closer look."""
    return find_hazards(repository, files).kills if repository.mentions(_KILLS_IN_SOURCE) else {}


def _signs_in(repository: Repository, code: Statement) -> tuple[list[str], set[int], bool]:
    """A statement's commands that kill by name, its ports, and whether it watches GPU memory."""
    source, in_product = repository.text_of(code), repository.is_product(code.file)
    text = _without_prose(code.node) if _CUE.search(source) else ""
    commands = [re.sub(r"""['", ]+""", " ", command) for command in _KILLS.findall(text)]
    # A port in one of the product's classes is the default of a setting.
    is_default = in_product and isinstance(code.node, ast.ClassDef)
    ports = set() if is_default else set(map(int, _PORT.findall(text)))
    return commands, ports, not in_product and bool(_WATCHES_MEMORY.search(source))


class _Prose(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if isinstance(node.value, ast.Constant) else node


def _without_prose(node: ast.stmt) -> str:
    """Comments and docstrings often mention what the code takes care not to do."""
    try:
        return ast.unparse(_Prose().visit(node))
    except (RecursionError, ValueError):
        return ""
