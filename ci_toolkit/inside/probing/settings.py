"""What the toolkit tells a probe, through one variable."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from dataclasses import dataclass
    from typing import Any, Literal
else:  # Importing dataclasses would add some milliseconds to the start of every test file.

    def dataclass(kind):
        kind.__init__ = lambda self, **values: vars(self).update(values)
        return kind


SETTINGS_VARIABLE = "CI_TOOLKIT_PROBE_SETTINGS"


@dataclass
class ProbeSettings:
    """An instance holds only the values that it was given, and only those are passed on."""

    exit_wait: float = 0
    #: The repository's root, as the process sees it, and the patterns of quarantined tests.
    top: str = ""
    quarantine: tuple[str, ...] = ()
    in_container: bool = False
    #: The vendor of the devices that the tests must be seen to use, and its visibility variables.
    accelerator: tuple[str, ...] = ()
    #: Another process of the run has already used such a device.
    proven: bool = False

    # For a file of a suite.
    #: pytest's `python_classes` and `python_functions`.
    classes: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()
    #: The tests that the user has named, and the user's arguments.
    only: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    #: The file must run as a script, and is never handed to pytest.
    forced: bool = False
    #: The tests that the script had started before it was handed to pytest.
    started: tuple[str, ...] = ()
    #: The name of the file's coverage data.
    data_name: str = ""
    #: The process shares its device with others.
    shares_device: bool = False

    # For a lane.
    role: Literal["file", "lane", "worker", "session", "controller", "info_only"] = "file"
    #: The lane's own paths, and the user's words that may be paths.
    tests: tuple[str, ...] = ()
    given: tuple[str, ...] = ()
    #: The files of this part, and then of this Slurm task, each as `PartFiles` takes them.
    part: tuple[str, ...] = ()
    #: The process only collects, to tell whether the other parts have any test.
    collects_only: bool = False

    # For a spread lane.
    #: The start of the names of the process's pipes.
    pipes: str = ""
    #: The variables that name its devices, which a conftest must not change.
    guarded: tuple[str, ...] = ()
    #: The flags that were taken for ours without a `--`.
    our_flags: tuple[str, ...] = ()
    interactive: bool = False
    #: The folder of the Slurm task, unless the process runs in a container.
    task: str = ""
    device_marks: tuple[tuple[str, int], ...] = ()
    #: The process tells of the libraries that it imports, so that a warm parent can follow.
    leads: bool = False
    #: The checkout with its slash, if each file is traced in a process of its own.
    traced_root: str = ""

    # For a worker.
    #: The files whose import has crashed.
    crashes: tuple[str, ...] = ()
    #: The worker reports each test's position from before any plugin reordered them.
    ranks: bool = False
    #: The questions about the devices to which it would give another answer than plain pytest.
    questions: tuple[str, ...] = ()
    #: The worker measures each test's device memory, and gives cached memory back.
    measures: bool = False
    #: Variables to set, unless the user has.
    defaults: tuple[tuple[str, str], ...] = ()

    # For the controller, and for a worker that has none.
    workers: int = 1
    #: The width of the user's terminal, if there is one.
    columns: int = 0
    #: Where the tests' `tmp_path` goes, if the process's own TMPDIR would not keep it.
    temp_root: str = ""
    #: How many of pytest's arguments are the user's.
    arguments_given: int = 0
    is_part: bool = False
    is_task: bool = False
    devices_hidden: bool = False
    no_conftests: bool = False
    #: If it does not start, it is started again with a device.
    has_second_start: bool = False

    def __or__(self, other: ProbeSettings) -> ProbeSettings:
        return ProbeSettings(**{**vars(self), **vars(other)})

    def variable(self) -> dict[str, str]:
        return {SETTINGS_VARIABLE: ascii(vars(self))}


def settings_in(env: Mapping[str, str]) -> ProbeSettings:
    """The text is the literal that `variable` wrote. `ast` too would be slow to import."""
    values: dict[str, Any] = eval(env.get(SETTINGS_VARIABLE) or "{}", {"__builtins__": {}})
    return ProbeSettings(**values)
