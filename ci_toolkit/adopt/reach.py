"""Finds tests that a file's `__main__` block would never run. Where in doubt, it finds none."""

import ast
import re
import warnings
from collections.abc import Iterator

from ci_toolkit.model.errors import Finding

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_MAIN_TEST = re.compile(r"__name__ == '__main__'|'__main__' == __name__")
_USE_PYTEST = "End the file with sys.exit(pytest.main([__file__])), or remove the block."


def parsed(data: bytes) -> ast.Module | None:
    """None where the source is newer than this interpreter, or broken."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(data)
    except (SyntaxError, ValueError, RecursionError):
        return None


def unreached(file: str, data: bytes) -> Iterator[Finding]:
    body = module.body if (module := parsed(data)) else []
    block = next(
        (s for s in body if isinstance(s, ast.If) and _MAIN_TEST.search(ast.unparse(s.test))), None
    )
    if not block:
        return
    definitions = {s.name: s for s in body if isinstance(s, Definition)}
    names = _reached(block, definitions)
    if any(name == "pytest" or name.startswith("pytest.") for name in names):
        return
    by_unittest = any(
        re.search(r"^unittest\.main$|TestRunner$|^absltest\.main$", name) for name in names
    )
    foreign = (name for name in names if name not in definitions)
    if not by_unittest and any(
        re.search(r"main$|run_?tests?|^(globals|locals|vars)$", n) for n in foreign
    ):
        return
    for name, test in definitions.items():
        if not _is_test(test) or name in names or _is_helper(test, body):
            continue
        if not by_unittest:
            yield Finding(file, test.lineno, f"the __main__ block never runs {name}.", _USE_PYTEST)
        elif test.lineno > block.lineno:
            problem = f"{name} is defined after the __main__ block has run the tests."
            yield Finding(file, test.lineno, problem, "Move the block to the end of the file.")
        elif not (isinstance(test, ast.ClassDef) and (test.bases or _is_base(name, definitions))):
            yield Finding(
                file,
                test.lineno,
                f"unittest does not run {name}: it is not a TestCase.",
                _USE_PYTEST,
            )


def _is_test(definition: Definition) -> bool:
    if not isinstance(definition, ast.ClassDef):
        return definition.name.startswith("test_")
    has_tests = any(
        isinstance(s, Definition) and s.name.startswith("test") for s in definition.body
    )
    return has_tests and (definition.name.startswith("Test") or bool(definition.bases))


def _is_helper(test: Definition, body: list[ast.stmt]) -> bool:
    """A function that another calls, such as test_model(size), runs with that one."""
    others = (s for s in body if isinstance(s, Definition) and s is not test)
    used = (n.id for other in others for n in ast.walk(other) if isinstance(n, ast.Name))
    return not isinstance(test, ast.ClassDef) and test.name in used


def _is_base(name: str, definitions: dict[str, Definition]) -> bool:
    classes = (d for d in definitions.values() if isinstance(d, ast.ClassDef))
    return any(ast.unparse(base) == name for one in classes for base in one.bases)


def _reached(block: ast.stmt, definitions: dict[str, Definition]) -> set[str]:
    """Every name that the block mentions, also through the file's own definitions."""
    names: set[str] = set()
    waiting = [block]
    while waiting:
        for node in ast.walk(waiting.pop()):
            if (
                isinstance(node, ast.Name | ast.Attribute)
                and (name := ast.unparse(node)) not in names
            ):
                names.add(name)
                if name in definitions and not _is_test(definitions[name]):
                    waiting.append(definitions[name])
    return names
