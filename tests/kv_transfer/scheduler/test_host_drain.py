"""A drain, on the small allocator of test_host_policy.py."""

from cluster_api.config.pool import PoolConfig
from kv_transfer.messages import PoolReport, RankResults
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.scheduler.pool_jobs import PoolJobScheduler
from kv_transfer.scheduler.pool_policy import WriteCosts
from kv_transfer.scheduler.pool_sources import WriteSources
from tests.kv_transfer.scheduler.test_host_policy import SESSION_BLOCKS, Worker
from tests.kv_transfer.scheduler.test_pool_jobs import NAMES


def test_a_drain_writes_the_sessions_of_both_tiers_and_reloads_none():
    worker = Worker(10 * SESSION_BLOCKS, 10 * SESSION_BLOCKS)
    keys = [worker.add_session(number) for number in range(15)]
    only_on_host = {key for key in keys if not worker.cache.get(key)}
    sources, config = WriteSources(worker.cache, worker, worker.tier), PoolConfig(address="h:1")
    pool = PoolJobScheduler(config, sources, PoolDirectory(None), NAMES, WriteCosts(1, 1), 1, "")
    pool.directory.is_up, written = True, []
    pool.flush()
    while jobs := pool.take_jobs(0, lambda _: True):
        written += jobs
        pool.on_rank_results([RankResults(pool=[PoolReport(job.id, "", 1) for job in jobs])], 0)
    assert set(pool.directory.entries) == set(keys)
    assert only_on_host and {job.key for job in written[-len(only_on_host) :]} == only_on_host
    assert all(job.on_host for job in written if job.key in only_on_host)
    assert not worker.tier.take_jobs()
    assert worker.tier.slots.num_unpinned == worker.tier.slots.num_slots
