"""Says what the programs that a traced step has started may read, and what they may hide."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?$")
#: These start no Python, so it does not matter which variables they get.
_PLAIN = re.compile(
    r"(ldconfig(\.real)?|uname|file|sysctl|lscpu|git|objdump|ld|as|g?cc|[cg]\+\+|clang(\+\+)?"
    r"|nvcc|ptxas|nvidia-smi|rocm-smi|rocminfo|true|sleep|echo|ps)$"
)
_START = r"""(?:^|[\s;&|(`'"/])"""
#: A Python that ignores our variables, a line that takes them away, or another machine.
_HIDES = re.compile(
    rf"{_START}(?P<what>(?:python[\d.]*t?|\$\{{?PYTHON\w*\}}?)['\"]?"
    r"(?:\s+-(?:[XW]\s*\S+|[bBdiOPqRsuvx]+(?=\s)))*\s+-[bBdiOPqRsuvx]*[IES]"
    r"|env(?:\s+-\S*)*?\s+(?:-[iu]|-(?=\s)|--ignore-environment|--unset)|exec\s+-c"
    r"|unset\s[^;\n]*(?:PYTHONPATH|CI_TOOLKIT)|PYTHONPATH=(?!['\"]?\$\{?PYTHONPATH))"
)
_ELSEWHERE = (
    r"docker|podman|nerdctl|apptainer|singularity|enroot|kubectl|ssh|sudo|su|srun|sbatch|mpirun"
    r"|mpiexec|tmux|screen|systemd-run|tox|bazel"
)
_LEAVES = re.compile(
    rf"(?m)(?:^|[;&|(`]|\s-\w*c\s|\bexec\s)\s*['\"]?(?:\S*/)?(?P<what>{_ELSEWHERE})\s"
)
_SEPARATORS = re.compile(r"""[\s;&|()<>`'"=,:]+""")
_LONGEST_SCRIPT = 2**20


def why_untraceable(words: Sequence[str], folder: str, inherits: bool) -> str:
    """The empty string if every Python process below this program is traced."""
    program = os.path.basename(words[0]) if words else ""
    if _PLAIN.match(program):
        return ""
    if not inherits:
        return f"it started {program} with another PYTHONPATH or a cleared environment"
    if _PYTHON.match(program):
        found = _HIDES.match(" ".join(["python", *words[1:]]))
        return f"it ran `{found['what']}`" if found else ""
    for text in _texts(words, folder):
        if found := _HIDES.search(text) or _LEAVES.search(text):
            return f"it ran `{found['what']}`"
    return ""


def paths_named(words: Sequence[str], folder: str) -> Iterator[str]:
    """What a program reads cannot be seen unless it is Python, so all that it is given counts."""
    if words and not _PYTHON.match(os.path.basename(words[0])):
        pieces = (piece for text in _texts(words, folder) for piece in _SEPARATORS.split(text))
        for piece in dict.fromkeys([*words, *pieces]):
            # A glob stands for its folder.
            fixed = re.sub(r"[^/]*[*?[].*", ".", piece.removeprefix("-I"))
            if fixed and os.path.exists(path := os.path.join(folder, fixed)):
                yield os.path.realpath(path)


def _texts(words: Sequence[str], folder: str) -> Iterator[str]:
    """The command line, and the shell scripts that it names or that those name."""
    texts, seen = [" ".join(words) + " "], set()
    pieces = list(words)
    for text in texts:
        yield text
        for piece in [*pieces, *_SEPARATORS.split(text)]:
            if piece not in seen and os.path.isfile(path := os.path.join(folder, piece)):
                seen.add(piece)
                with suppress(OSError), open(path, "rb") as file:
                    start = file.readline(200)
                    if piece.endswith(".sh") or re.match(rb"#!.*\b(ba|da|z)?sh\b", start):
                        script = os.fsdecode(start + file.read(_LONGEST_SCRIPT))
                        texts.append(re.sub(r"(?m)^\s*#.*", "", script))
                    elif start.startswith(b"#!"):
                        texts.append(os.fsdecode(start))
