"""Follows a program that a traced step has started, to the paths that it names and its children.

A child is taken to have escaped the tracer unless it is known not to have. Known are a Python that
gets our variables, a tool that starts no other, and a shell script that is made of those.
"""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ci_toolkit import shell

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_SHELLS = ("sh", "bash", "dash", "zsh")
#: These read no file that they are given, so their arguments need not be known.
_READ_NOTHING = re.compile(
    r":|\[\[?|test|true|false|echo|printf|exit|return|set|shift|sleep|wait|kill|pwd|umask|ulimit"
    r"|fi|done|\}|break|continue|mkdir|touch|rm|tee|dirname|basename|seq|date|which|type|mktemp"
)
#: These start no Python, so it does not matter which variables they get.
_PLAIN = re.compile(
    r"ldconfig(\.real)?|ldd|uname|file|sysctl|lscpu|lspci|nproc|getconf|free|df|hostname|id|whoami"
    r"|p(s|grep)|nvidia-smi|rocm-smi|amd-smi|rocminfo|npu-smi|xpu-smi|git|curl|wget"
    r"|(\w+-linux-gnu-)?(g?cc|[cg]\+\+|clang(\+\+)?|ld|as|ar|nm|objdump|readelf)(-\d+)?"
    r"|nvcc|ptxas(-\w+)?|cuobjdump|nvdisasm|cat|head|tail|wc|sort|uniq|cut|tr|cmp|diff|[ef]?grep|rg|sed"
    r"|g?awk|ls|find|du|stat|cp|mv|ln|chmod|tar|g(un)?zip|(un)?zip|(md5|sha\d+)sum|realpath"
    r"|readlink|for"
)
_STARTS_ANOTHER = re.compile(r"-exec(dir)?|-ok(dir)?|--(to-command|pre)\b.*|.*\bsystem ?\(.*", re.S)
#: Given no path, these look at the current folder.
_LOOK_AROUND = re.compile(r"(ls|find|du|rg) |[ef]?grep (.* )?(-\w*[rR]|--recursive)", re.S)
#: Any other command of git's may look at the whole checkout.
_GIT_FACTS = {"rev-parse", "describe", "log", "config", "remote", "version", "--version", "branch"}
_WRAPPERS = ("env", "exec", "command", "timeout", "nice", "nohup", "time", "stdbuf", "setsid")
_SET_VARIABLES = ("export", "unset", "declare", "local", "readonly", "read")
_ASSIGNMENT = re.compile(r"(\w+)\+?=(.*)", re.S)
#: What the shell does not expand in a word. Double quotes are matched only to be kept.
_LITERAL = re.compile(r"""\\.|("(?:\\.|[^"])*")|'[^']*'""", re.S)
_SEPARATORS = re.compile(r"[\s=,:@]+")
_LONGEST_SCRIPT, _MOST_COMMANDS = 2**20, 10_000
_NOT_FOLLOWED = "it ran a script that cannot be followed"


class _Expanded(str):
    """A word that the shell completes, so that its value is not known."""


class Program:
    """What one started program, and all below it, may have done."""

    def __init__(
        self, words: Sequence[str], folder: str, inherits: bool, search_path: str, top: str
    ) -> None:
        #: Why a Python below it may not have been traced. It is empty if all were.
        self.blind = ""
        #: The same, where our variables were withheld or a Python was told to ignore them.
        self.escape = ""
        #: The paths that it names, and those among them that it is told to write.
        self.paths: set[str] = set()
        self.outputs: set[str] = set()
        # A `cd` or an assignment may be in a branch or a subshell, so each counts as a possibility.
        self._folders, self._inherits = {folder}, inherits
        self._search_path, self._top, self._commands = search_path, top, 0
        try:
            self._follow(words)
        except RecursionError:  # A script calls itself.
            self._escapes(_NOT_FOLLOWED)

    def _escapes(self, why: str, drops_variables: bool = False) -> None:
        self.blind = self.blind or why
        self.escape = self.escape or why * (drops_variables or not self._inherits)

    def _follow(self, words: Sequence[str]) -> None:
        while words and (words[0] in shell.KEYWORDS or _ASSIGNMENT.fullmatch(words[0])):
            self._assign(words[0])
            words = words[1:]
        self._commands += 1
        if self._commands > _MOST_COMMANDS or any(isinstance(w, _Expanded) for w in words[:1]):
            return self._escapes("it ran a command whose name is not known")
        if not words:
            return None
        name, arguments = os.path.basename(words[0]), words[1:]
        files = self._find(words[0])
        self.paths.update(files)
        # In the checkout, a name says nothing about what a program does.
        is_own = any(os.path.realpath(file).startswith(f"{self._top}/") for file in files)
        if is_own and not (_PYTHON.fullmatch(name) and not any(map(_first_line, files))):
            return self._follow_files(files, name, arguments)
        if _PYTHON.fullmatch(name):
            return self._follow_python(name, arguments)
        if name in _SHELLS or name in (".", "source"):
            return self._follow_shell(name, arguments)
        if name in _WRAPPERS:
            return self._follow_wrapper(name, arguments)
        if name in _SET_VARIABLES:
            for word in arguments:
                self._assign(word if "=" in word or name == "export" else f"{word}=")
            return None
        if name == "cd" and len(arguments) == 1 and not isinstance(arguments[0], _Expanded):
            self._folders |= set(filter(os.path.isdir, self._places(arguments[0])))
            return None
        if _READ_NOTHING.fullmatch(name) or _PLAIN.fullmatch(name):
            return self._follow_tool(name, arguments)
        return self._follow_files(files, name, arguments)

    def _assign(self, word: str) -> None:
        name, value = found.groups() if (found := _ASSIGNMENT.fullmatch(word)) else ("", "")
        is_longer = isinstance(word, _Expanded) and re.match(r"\$\{?PYTHONPATH\b", value)
        if name.startswith("CI_TOOLKIT") or (name == "PYTHONPATH" and not is_longer):
            self._inherits = False
        elif name in ("PATH", "BASH_ENV", "ENV") or (isinstance(word, _Expanded) and not name):
            self._escapes(f"a script changed {name or 'its variables'}")

    def _follow_python(self, name: str, arguments: Sequence[str]) -> None:
        if not self._inherits:
            self._escapes(f"it started {name} with another PYTHONPATH or a cleared environment")
        words = iter(arguments)
        for word in words:
            flags, takes_value, value = re.split(r"([cmXW]|$)", word, maxsplit=1)
            if isinstance(word, _Expanded) and word[0] in "$`-":
                self._escapes(f"it started {name} with options that are not known")
            elif re.fullmatch(r"-\w*[IES]\w*", flags):
                self._escapes(f"it ran `{name} {flags}`", drops_variables=True)
            if not word.startswith("-") or (takes_value in ("c", "m") and word[1] != "-"):
                break
            if takes_value and not value:
                next(words, None)

    def _follow_shell(self, name: str, arguments: Sequence[str]) -> None:
        words, flags = list(arguments), ""
        while words and re.match(r"[-+].", words[0]):
            flags += words.pop(0)
            del words[: flags.endswith("o")]
        self._name(words[1:])
        if not words or isinstance(words[0], _Expanded) or re.search("[ils]", flags):
            self._escapes(f"it ran {name} with commands that are not known")
        elif "c" in flags:
            self._follow_text(words[0])
        else:
            files = [path for path in self._places(words[0]) if os.path.isfile(path)]
            self.paths.update(files)
            if not files:
                self._escapes(f"it ran {name} with a script that is gone")
            for file in files:
                self._follow_script(file)

    def _follow_wrapper(self, name: str, arguments: Sequence[str]) -> None:
        words = list(arguments)
        if name == "command" and words[:1] == ["-v"]:
            return
        while words and re.match(r"-|\d[\d.]*[smh]?$", words[0]):
            if words.pop(0) != "--" and name in ("env", "exec"):
                self._escapes(f"it ran {name} with options that may clear the environment", True)
        self._follow(words)

    def _follow_tool(self, name: str, arguments: Sequence[str]) -> None:
        if _READ_NOTHING.fullmatch(name) and name not in ("test", "[", "[["):
            return
        named = self._name(arguments)
        if _PLAIN.fullmatch(name) and any(isinstance(word, _Expanded) for word in arguments):
            self._escapes(f"it gave {name} a path that is not known")
        if any(map(_STARTS_ANOTHER.fullmatch, arguments)):
            self._escapes(f"it ran {name}, which may have started anything")
        if _LOOK_AROUND.match(" ".join([name, *arguments, ""])) and not named:
            self.paths |= self._folders
        elif name == "git" and _GIT_FACTS.isdisjoint(arguments):
            self.paths.add(self._top)

    def _follow_files(self, files: Sequence[str], name: str, arguments: Sequence[str]) -> None:
        lines = list(map(_first_line, files))
        if not (lines and all(lines)):
            self._name(arguments)
            return self._escapes(f"it ran {name}, which may have started anything")
        for file, line in zip(files, lines, strict=True):
            self._follow([*line, file, *arguments])
        return None

    def _follow_script(self, file: str) -> None:
        if not os.access(file, os.R_OK) or os.path.getsize(file) > _LONGEST_SCRIPT:
            return self._escapes(_NOT_FOLLOWED)
        return self._follow_text(os.fsdecode(Path(file).read_bytes()))

    def _follow_text(self, text: str) -> None:
        words: list[str] = []
        redirect = ""
        for kind, token, _ in shell.tokens(f"{text}\n"):
            if kind == "unknown" or token in ("<<", "<<-") or self._commands > _MOST_COMMANDS:
                return self._escapes(_NOT_FOLLOWED)
            if kind == "operator":
                self._follow(words)
                words = []
            elif kind == "word" and not redirect:
                words.append(self._word(token))
            elif kind == "word" and "&" not in redirect[1:]:
                word = self._word(token)
                self._follow_tool("cat", [word]) if "<" in redirect else self._writes(word)
            redirect = token if kind == "redirect" else ""
        return None

    def _word(self, token: str) -> str:
        active = _LITERAL.sub(lambda found: found[1] or "", token)
        if re.search(r"\$\(|`", active):
            inner = re.search(r"\$\((.*)\)|`(.*)`", token, re.S)
            self._follow_text(inner[1] or inner[2] or "") if inner else self._escapes(_NOT_FOLLOWED)
        try:
            plain = " ".join(shlex.split(token))
        except ValueError:
            return _Expanded(token)
        return _Expanded(plain) if re.search(r"[$`]", active) else plain

    def _places(self, path: str) -> list[str]:
        return [os.path.join(folder, path) for folder in sorted(self._folders)]

    def _find(self, program: str) -> list[str]:
        if "/" in program:
            return [path for path in self._places(program) if os.path.isfile(path)]
        folders = (place for entry in self._search_path.split(":") for place in self._places(entry))
        return list(filter(None, [shutil.which(program, path=":".join(folders))]))

    def _writes(self, word: str) -> None:
        self.outputs.update(self._places(word))

    def _name(self, words: Sequence[str]) -> bool:
        """What a program reads cannot be seen unless it is Python, so all that it is given counts.

        Returns whether any of the words is a path that exists.
        """
        is_any = False
        for before, word in zip(["", *words], words, strict=False):
            if before == "-o":
                self._writes(word)
            for piece in dict.fromkeys([word, *_SEPARATORS.split(word)]):
                # A glob stands for its folder.
                fixed = re.sub(r"[^/]*[*?[{].*", ".", re.sub(r"^-[IL]", "", piece))
                for path in self._places(fixed) if fixed and "\0" not in fixed else ():
                    exists = os.path.exists(path)
                    is_any |= exists
                    # Any other word may be a secret, and so must not be stored.
                    if exists or ("/" in fixed and os.path.isdir(os.path.dirname(path))):
                        self.paths.add(path)
        return is_any


def _first_line(file: str) -> list[str]:
    """The interpreter of a script, with its arguments. It is empty for a binary."""
    with suppress(OSError), open(file, "rb") as program:
        if (line := program.readline(500)).startswith(b"#!"):
            return os.fsdecode(line[2:]).split()
    return []
