"""The `ci-toolkit` program. It does what must not be done inside nox's or invoke's process."""

import gc
import os
import sys


def main() -> None:
    # We make many objects and hardly any cycle, so most collections would only cost time.
    gc.set_threshold(100_000)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The caller started us with this stream closed.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    status = _run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:
        # The reader has left. Python would complain of it at exit, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    if arguments in (["--help"], ["-h"]):  # Importing click would be most of its time.
        from ci_toolkit.commands import overview

        try:
            print(overview(), flush=True)
        except BrokenPipeError:
            pass
        except OSError as error:
            print(f"error: cannot write the help: {error.strerror}.", file=sys.stderr)
            return 3
        return 0
    from ci_toolkit.cli import dispatch

    return dispatch(arguments)


if __name__ == "__main__":
    main()
