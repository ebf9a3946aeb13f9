"""Groups the flags of the commands that run tests by task, in --help."""

import click

_BY_TASK = {
    "Run faster": "-n --reuse --reuse-audit --compile-cache --preload --fast-exit",
    "Choose the tests": """--suite --test --arch --mode --example -k --device --nightly
        --with-nightly --labels --strict --changed-since --failed --failed-from""",
    "Deal with failures": """--test-timeout --timeout --timeout-per-file --job-timeout
        --cpu-run-timeout --build-timeout --interactive --repeat --continue-on-error
        --kill-on-failure --max-fail --enable-retry --max-attempts --retry-wait-seconds
        --retry-timeouts --retry-timeout-increase --fail-on-unrun --exit-wait""",
    "Choose where the tests run": """--python --devices --devices-per-worker --devices-per-file
        --jobs --npu-slots --cpu-run-slots --backend --allow-cpu --spread --container --image
        --shell --provider --lease-timeout""",
    "Split among hosts": """--part --auto-partition-id --auto-partition-size --split-files
        --durations-file --store-durations --slurm --detach --resume""",
}


class GroupedHelp(click.Command):
    #: The help of flags that pass through to another program, and that we act on too.
    passed_flags: tuple[tuple[str, str], ...] = ()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {row[0].split()[0]: row for row in self.passed_flags}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows[parameter.opts[0]] = row
        groups = {
            task: [rows.pop(flag) for flag in flags.split() if flag in rows]
            for task, flags in _BY_TASK.items()
        }
        for task, own in (groups | {"Other options": list(rows.values())}).items():
            if own:
                with formatter.section(task):
                    formatter.write_dl(own, col_max=24)
