"""pytest-xdist sends this module's source to each worker, and runs it before pytest starts there.

A worker writes no report. It collects the same tests as its controller would, describes its
failures, and logs its stacks at the time limit. It is given its own devices and ports here, before
anything can have opened a device.
"""

import os
import sys

if __name__ == "__channelexec__":
    home, settings, share = globals()["channel"].receive()
    os.environ.update(share)
    sys.path.insert(0, home)
    __import__("ci_toolkit")
    del sys.path[0]

    from ci_toolkit.inside.probing import exit_wait, probe, record

    vars(record.settings).update(settings, exit_wait=0)
    exit_wait.log_stacks_on_request()
    probe.install(pytest_only=True)
