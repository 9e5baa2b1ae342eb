import pytest

from tests.faults.rig import FaultRig


@pytest.fixture(scope="package")
def shared_rig(tmp_path_factory):
    with FaultRig(tmp_path_factory.mktemp("rig")) as running:
        yield running


@pytest.fixture
def rig(shared_rig):
    """Whole at the start, and holding nothing at the end."""
    shared_rig.await_whole()
    yield shared_rig
    shared_rig.mend()
    shared_rig.await_whole()
    shared_rig.await_idle(15)
