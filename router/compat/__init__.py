"""The import paths of version 0.1 for `place`, `Dispatcher` and the types that they take.

This folder is on the package's `__path__`, so `compat/plans.py` is imported as `router.plans`.
`router.cost` is a package now, and keeps its two names itself. Nothing in Baton imports from here.
"""
