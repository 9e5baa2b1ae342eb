import pytest

from tests.support.cluster import Cluster


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.engine)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The default `baton up`, shared by the whole run. Leave its processes alive."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running
