"""The pool: snapshots in a Mooncake Store, beyond the life of any one worker."""
