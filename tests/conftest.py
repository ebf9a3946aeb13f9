import signal
from contextlib import suppress

import pytest

from tests.harness import Repo

# The tests in gpu/ must also run on a host that has only the frameworks.
with suppress(ModuleNotFoundError):
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=200,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")

# Under nohup or `&`, what we start would ignore these too. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def repo(tmp_path):
    """A user's repository, in a path with a space and an accent."""
    made = Repo(tmp_path / "dépôt one", leases=tmp_path / "leases")
    yield made
    made.end_what_was_started()
