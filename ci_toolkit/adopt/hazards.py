"""Finds what makes test files unsafe to run side by side: killing by name, fixed ports,
and a look at how full the GPU is.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterable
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
    kills: dict[tuple[str, str], list[str]]
    #: The files that reach each port, if there are several.
    ports: dict[int, list[str]]
    #: The files that ask how much of a GPU's memory others use, and so may refuse to share it.
    watchers: set[str]
    #: For each port, the place that most of those files reach.
    places: dict[int, str]


def find_hazards(repository: Repository, files: Iterable[str]) -> Hazards:
    kills: dict[tuple[str, str], list[str]] = {}
    ports: dict[int, list[str]] = {}
    seen: dict[Statement, tuple[list[str], list[str]]] = {}
    watching: set[Statement] = set()
    watchers: set[str] = set()
    places: dict[int, Counter[str]] = {}
    for file in files:
        own_kills: dict[tuple[str, str], None] = {}
        own_ports: set[int] = set()
        for code in repository.reached_by(file):
            if code not in seen:
                source = repository.text_of(code)
                text = _without_prose(code.node) if _CUE.search(source) else ""
                if _WATCHES_MEMORY.search(source) and not repository.is_product(code.file):
                    watching.add(code)
                # A port in one of the product's classes is the default of a setting.
                is_default = isinstance(code.node, ast.ClassDef) and repository.is_product(
                    code.file
                )
                seen[code] = _KILLS.findall(text), [] if is_default else _PORT.findall(text)
            for command in seen[code][0]:
                own_kills[
                    re.sub(r"""['", ]+""", " ", command), f"{code.file}:{code.node.lineno}"
                ] = None
            watchers.update([file] if code in watching else ())
            for port in set(map(int, seen[code][1])):
                own_ports.add(port)
                places.setdefault(port, Counter())[f"{code.file}:{code.node.lineno}"] += 1
        for key in own_kills:
            kills.setdefault(key, []).append(file)
        for port in own_ports:
            ports.setdefault(port, []).append(file)
    shared = {
        port: users for port, users in sorted(ports.items()) if len(users) > 1 and port < 65536
    }
    return Hazards(kills, shared, watchers, {p: places[p].most_common(1)[0][0] for p in shared})


def find_kills(repository: Repository, files: Iterable[str]) -> dict[tuple[str, str], list[str]]:
    """As `Hazards.kills`. Most repositories have no such command, and need no closer look."""
    return find_hazards(repository, files).kills if repository.mentions(_KILLS_IN_SOURCE) else {}


class _Prose(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if isinstance(node.value, ast.Constant) else node


def _without_prose(node: ast.stmt) -> str:
    """Comments and docstrings often mention what the code takes care not to do."""
    try:
        return ast.unparse(_Prose().visit(node))
    except (RecursionError, ValueError):
        return ""
