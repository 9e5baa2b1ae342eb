import signal

import pytest

from tests.support.cluster import Cluster
from tests.support.groups import end_group, for_group


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    groups = {}
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.engine)
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
        groups.setdefault(_group_of(item), []).append(item)
    items[:] = [item for group in groups.values() for item in group]


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    if nextitem is None or _group_of(nextitem) != _group_of(item):
        end_group()


def pytest_sessionfinish():
    end_group()  # after an interruption


def _group_of(item):
    """Tests that share engines run together in one process, so that those are started once."""
    if "cluster" in item.fixturenames:
        return "cluster"
    has_shared_fixtures = item.path.with_name("conftest.py").exists()
    return item.path.parent.name if has_shared_fixtures else item.path.stem


@pytest.fixture
def cluster(tmp_path_factory):
    """The default `baton up`, shared by every test that asks for it. Leave its processes alive."""
    return for_group(lambda: Cluster(tmp_path_factory.mktemp("cluster")))
