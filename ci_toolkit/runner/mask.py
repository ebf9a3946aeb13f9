"""Finds the secrets of a run, and keeps them out of the commands that its results suggest."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping

from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.inside.masking.secrets import URL_LOGIN, secrets_in
from ci_toolkit.model.job import Work

_LOGIN = re.compile(URL_LOGIN)
_REFERENCE = re.compile(r'"\$\{(\w+)\}"')


def mask_of(work: Work, env: Mapping[str, str]) -> Mask:
    own = {item for job in (*work.setup, *work.jobs) for s in job.steps for item in s.env.items()}
    tables = [env, *({name: value} for name, value in own)]
    tables += ({"": url} for url in work.urls)
    return mask_for(tables, work.rules.secrets)


def mask_for(tables: Collection[Mapping[str, str]], names: Collection[str]) -> Mask:
    """`names` are the variables that the config declares to be secrets."""
    declared = (table.get(name, "") for name in names for table in tables)
    return Mask(declared, set().union(*map(secrets_in, tables)))


def joined_without_secrets(words: Iterable[str], names: Collection[str]) -> str:
    """As `shlex.join`, but a secret in an argument refers to its variable. Ids stay as they are."""
    variables = {
        value: name
        for name, value in os.environ.items()
        if value and name.isidentifier() and (name in names or secrets_in({name: value}))
    }
    values = "|".join(map(re.escape, sorted(variables, key=len, reverse=True))) or "(?!)"

    def quoted(word: str) -> str:
        if not word or "::" in word:
            return shlex.quote(word)
        return "".join(
            f'"${{{variables[piece]}}}"'
            if n % 2
            else piece and shlex.quote(_LOGIN.sub("://***@", piece))
            for n, piece in enumerate(re.split(f"({values})", word))
        )

    return " ".join(map(quoted, words))


def split_with_secrets(line: str) -> list[str]:
    """Undoes `joined_without_secrets`."""
    return shlex.split(_REFERENCE.sub(lambda m: shlex.quote(os.environ.get(m[1], m[0])), line))
