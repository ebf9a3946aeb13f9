import contextlib

import pytest

from tests.workers.simulated import Engine


@pytest.fixture
def lane(tmp_path):
    """Makes a coordinator, inside a simulated engine."""
    (tmp_path / "logs").mkdir()
    with contextlib.ExitStack() as stack:

        def make(**settings):
            engine = Engine(tmp_path, **settings)
            stack.callback(engine.coordinator.close)
            return engine

        yield make
