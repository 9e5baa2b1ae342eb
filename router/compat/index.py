from router.prefix.index import POOL_PREFIX, Resumable

__all__ = ["POOL_PREFIX", "Resumable"]
