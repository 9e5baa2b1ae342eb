import gc
import sys
import weakref
from itertools import islice

import pytest

from cluster_api.heap import short_collections


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def collections():
    gc.disable()
    yield short_collections()
    gc.enable()


def test_a_new_cycle_goes_at_once_and_an_old_one_when_the_heap_has_grown(collections):
    kept = Cycle()
    new, old = weakref.ref(Cycle()), weakref.ref(kept)
    next(collections)
    del kept
    list(islice(collections, 100))
    assert new() is None and old() is not None
    ballast = [object() for _ in range(sys.getallocatedblocks() // 2)]
    list(islice(collections, 100))
    assert old() is None and ballast
