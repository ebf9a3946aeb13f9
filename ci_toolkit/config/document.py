"""One TOML file, turned into typed values with errors that name the line and the fix."""

import re
import tomllib
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, NoReturn, TypeVar, get_origin

import msgspec
from msgspec import inspect

from ci_toolkit.model.errors import InputError, nearest
from ci_toolkit.repo.reading import read_config_text

T = TypeVar("T")
Keys = tuple[str, ...]

_TOML_WORDS = {"`object`": "a table", "`array`": "a list", " | null": ""}


class Document:
    def __init__(self, path: Path, under: Keys = ()) -> None:
        self.path = path
        self._under = under
        self._text = read_config_text(path)
        try:
            table: Any = tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path}: {error}. Correct the TOML there.") from error
        for key in under:
            table = table.get(key) if isinstance(table, dict) else None
        self.table: dict[str, Any] = table or {}

    def convert(self, table: dict[str, Any], kind: type[T]) -> T:
        try:
            return msgspec.convert(table, kind)
        except msgspec.ValidationError as error:
            self._explain(table, kind, (), str(error))

    def fail(self, keys: Keys, problem: str) -> NoReturn:
        dotted = ".".join((*self._under, *keys))
        raise InputError(f"{self.path}:{self._line_of(keys)}: {dotted}: {problem}")

    def _explain(self, value: Any, kind: Any, keys: Keys, message: str) -> NoReturn:
        """Descend to the value at fault: msgspec's own path leaves out the names of tables."""
        for key, inner_kind in self._members(value, kind, keys):
            try:
                msgspec.convert(value[key], inner_kind)
            except msgspec.ValidationError as error:
                self._explain(value[key], inner_kind, (*keys, str(key)), str(error))
        problem = message.split(" - at `")[0]
        for word, plain in _TOML_WORDS.items():
            problem = problem.replace(word, plain)
        hint = "" if isinstance(value, dict) else f" (it is {value!r})"
        self.fail(keys, f"{problem[0].lower()}{problem[1:]}{hint}. See docs/config.md.")

    def _members(self, value: Any, kind: Any, keys: Keys) -> list[tuple[Any, Any]]:
        kind = kind.__args__[0] if get_origin(kind) is Annotated else kind
        if isinstance(kind, UnionType) and NoneType in kind.__args__:
            kind = kind.__args__[0]
        info = inspect.type_info(kind)
        if isinstance(value, dict) and isinstance(info, inspect.StructType):
            kinds = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
            for key in value:
                if key not in kinds:
                    self.fail((*keys, key), f"unknown key. {nearest(key, kinds)}")
            return [(key, kinds[key]) for key in value]
        if isinstance(value, dict) and isinstance(info, inspect.DictType):
            return [(key, kind.__args__[1]) for key in value]
        if isinstance(value, list) and isinstance(info, inspect.VarTupleType):
            return [(index, kind.__args__[0]) for index in range(len(value))]
        return []

    def _line_of(self, keys: Keys) -> int:
        """tomllib keeps no positions, so follow the keys through the text, each after the last."""
        position = 0
        for key in (*self._under, *keys):
            spelled = rf"""(?m)^[^#\n]*?(?<![\w-])["']?({re.escape(key)})["']?\s*[.=\]]"""
            line_start = self._text.rfind("\n", 0, position) + 1
            if found := re.compile(spelled).search(self._text, line_start):
                position = found.start(1)
        return self._text.count("\n", 0, position) + 1
