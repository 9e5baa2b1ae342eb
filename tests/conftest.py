import re
import signal

import pytest

from tests.support.cluster import Cluster
from tests.support.groups import end_group, for_group

# These need the most memory, so they take turns in one process.
_LARGE = (
    "test_ray",
    "test_live_cluster",
    "test_extreme_sampling",
    "test_containers",
    "test_chaos",
    "cluster",
)
# Beside the largest runs one that is long and small.
_FIRST = (*_LARGE, "test_soft_roce")
_ALL_ENGINE = re.compile(rb"^pytestmark = .*pytest\.mark\.engine", re.MULTILINE)


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """Importing files only to deselect their tests would take much of the logic subset's time."""
    if config.option.markexpr == "not engine" and collection_path.match("test_*.py"):
        return bool(_ALL_ENGINE.search(collection_path.read_bytes())) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    groups = {name: [] for name in _FIRST}
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.engine)
        name = _group_of(item)
        item.add_marker(pytest.mark.xdist_group("large" if name in _LARGE else name))
        groups.setdefault(name, []).append(item)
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
    is_sharing = {"shared_rig", "scripted"}.intersection(item.fixturenames)
    return item.path.parent.name if is_sharing else item.path.stem


@pytest.fixture
def cluster(tmp_path_factory):
    """The default `baton up`, shared by every test that asks for it. Leave its processes alive."""
    return for_group(lambda: Cluster(tmp_path_factory.mktemp("cluster")))
