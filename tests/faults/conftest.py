import pytest

from tests.faults.rig import FaultRig
from tests.support.groups import for_group


@pytest.fixture
def shared_rig(tmp_path_factory):
    return for_group(lambda: FaultRig(tmp_path_factory.mktemp("rig")))


@pytest.fixture
def rig(shared_rig):
    """Whole at the start, and holding nothing at the end."""
    shared_rig.await_whole()
    yield shared_rig
    shared_rig.mend()
    shared_rig.await_whole()
    shared_rig.await_idle(15)
