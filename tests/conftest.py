import pytest

from tests.support.cluster import Cluster


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.engine)
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))


def _group_of(item):
    """Tests that share engines run in one process, so that those are started once."""
    if "cluster" in item.fixturenames:
        return "cluster"
    has_shared_fixtures = item.path.with_name("conftest.py").exists()
    return item.path.parent.name if has_shared_fixtures else item.path.stem


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The default `baton up`, shared by the whole run. Leave its processes alive."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running
