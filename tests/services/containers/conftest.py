import contextlib

import pytest

import docker
from tests.servers import IMAGE, docker_engine


@pytest.fixture(scope="session")
def engine_address():
    with docker_engine() as address:
        yield address


@pytest.fixture
def engine(engine_address, repo):
    """The engine's API. A bystander runs all along; nothing else may be left at the end."""
    repo.env["DOCKER_HOST"] = engine_address
    with contextlib.closing(docker.APIClient(engine_address)) as api:
        settings = api.create_host_config(network_mode="none")
        bystander = api.create_container(IMAGE, ["sleep", "600"], host_config=settings)["Id"]
        api.start(bystander)
        api.others = lambda: [c for c in api.containers(all=True) if c["Id"] != bystander]
        yield api
        left, untouched = api.others(), api.inspect_container(bystander)["State"]["Running"]
        for id in (bystander, *(container["Id"] for container in left)):
            with contextlib.suppress(docker.errors.APIError):
                api.remove_container(id, force=True)
        assert untouched and left == []
