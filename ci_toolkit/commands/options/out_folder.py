"""Takes a --out folder for one run, so that nobody can read another run's verdict in it."""

import os
from contextlib import suppress
from pathlib import Path

import click

from ci_toolkit.commands.options.help import GroupedHelp
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Run
from ci_toolkit.repo.writing import lock_alone, writing
from ci_toolkit.services.slurm import TASK_VARIABLE

#: Holds the results of --failed-from, which taking the same folder as --out would remove.
EARLIER_RUN = "ci_toolkit.earlier_run"
_VERDICT_FILES = ("results.json", "events.jsonl", "junit.xml", "report.html")


class RunCommand(GroupedHelp):
    """Takes the folder before anything can fail, even the parsing of the other flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own_words = args[: args.index("--")] if "--" in args else args
        flags = {word.partition("=")[0] for word in own_words}
        writes_nothing = not flags.isdisjoint({"--dry-run", *ctx.help_option_names})
        # A Slurm task gets the same arguments as its driver, which has taken the folder.
        if "--out" in flags and not (
            ctx.resilient_parsing or writes_nothing or TASK_VARIABLE in os.environ
        ):
            given = self.make_context(
                ctx.info_name, list(args), resilient_parsing=True, ignore_unknown_options=True
            ).params
            out = given.get("out")
            goes_on_in_slurm = "slurm" in given and not flags.isdisjoint({"--slurm", "--resume"})
            if isinstance(earlier := given.get("failed_from"), Path):
                from ci_toolkit.parsers.results import load_run

                with suppress(InputError):  # The command will say what is wrong.
                    ctx.meta[EARLIER_RUN] = load_run(earlier, Run)
            if isinstance(out, Path) and not (goes_on_in_slurm and (out / "slurm.json").exists()):
                take(out)
        return super().parse_args(ctx, args)


def take(folder: Path) -> None:
    """Lock the folder until the command ends, and remove the verdict that an earlier run left."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        click.get_current_context().find_root().call_on_close(lambda: os.close(descriptor))
        lock_alone(descriptor, f"another run is writing to {folder}. Give each run its own --out.")
        for name in _VERDICT_FILES:
            (folder / name).unlink(missing_ok=True)
