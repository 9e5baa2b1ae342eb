"""Taking new keys, tenants and admission settings while serving."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cluster_api.config import Config
from cluster_api.config.load import KEY_FILES, ConfigSource
from cluster_api.config.security import SecurityConfig
from cluster_api.errors import UserError
from cluster_api.hangup import Hangup, HangupListener

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1
_MOUNT_SECONDS = 1.0
_LIVE_KEYS = ("api_key", "tenants", "admin_key")
_LIVE = ("admission.", *(f"security.{name}." for name in _LIVE_KEYS))


def with_live_settings(running: Config, new: Config) -> Config:
    """`running`, with those settings of `new` that need no restart. Raises UserError."""
    keys = {name: getattr(new.security, name) for name in _LIVE_KEYS}
    try:
        security = SecurityConfig.model_validate({**dict(running.security), **keys})
    except ValidationError as error:
        raise UserError(f"security: {error.errors()[0]['msg']}") from None
    return running.model_copy(update={"security": security, "admission": new.admission})


class ConfigReloader:
    """Follows one process's configuration. Make it on the main thread, before anything slow.

    It reads again on SIGHUP, when a file in `security.keys_path` changes, and when the
    configuration file's link is swapped, as Kubernetes does to a mounted volume. A file that is
    edited in place waits for the signal, since it may be half written. A reload is taken whole or
    not at all.
    """

    def __init__(
        self,
        source: ConfigSource,
        component: str,
        prepare: Callable[[Config], Config] = lambda config: config,
        say: Callable[[int, str], object] = logger.log,
    ) -> None:
        """`prepare` adds to the first configuration. `say` takes a log level. Raises UserError."""
        self._source, self._has_router, self._say = source, component == "router", say
        self.hangups = HangupListener()
        self._first = source.load()
        self.config = prepare(self._first)
        """What is in force."""
        self._mounts, self._looked_at = self._read_mounts(), 0.0
        self._listeners: list[Callable[[Config], object]] = []

    def subscribe(self, apply: Callable[[Config], object]) -> None:
        """It is called from `poll` with each new configuration, and may raise UserError."""
        self._listeners.append(apply)

    async def follow(self) -> None:
        while True:
            self.poll(time.monotonic())
            await asyncio.sleep(POLL_SECONDS)

    def poll(self, now: float) -> None:
        """Raises SIGTERM in this process if its terminal has hung up."""
        hangup, before = self.hangups.poll(now), self._mounts
        if hangup is Hangup.STOP:
            signal.raise_signal(signal.SIGTERM)
            return
        if hangup or now - self._looked_at >= _MOUNT_SECONDS:
            self._mounts, self._looked_at = self._read_mounts(), now
        if hangup or self._mounts != before:
            self.reload()

    def reload(self) -> None:
        try:
            new = self._source.load()
            config = with_live_settings(self.config, new)
            self._check(config)
            for apply in self._listeners:
                apply(config)
        except UserError as error:
            self._say(logging.ERROR, f"Reload refused, and the old settings stay: {error}")
            return
        changed = ", ".join(_differences(self.config, config)) or "nothing has changed"
        self.config = config
        self._say(logging.INFO, f"Reloaded: {changed}")
        if late := [key for key in _differences(self._first, new) if not _is_live(key)]:
            self._say(logging.WARNING, f"These wait for a restart: {', '.join(late)}")

    def _check(self, config: Config) -> None:
        old, new = self.config.security, config.security
        # An empty or cut-off file is valid, and would open the cluster to everyone.
        if old.all_tenants and not new.all_tenants:
            raise UserError("it would leave no API key; only a restart opens a cluster")
        if old.admin_key and not new.admin_key:
            raise UserError("it would leave no admin key; only a restart removes that")
        # The router would then refuse its gateways, or take anyone for one.
        gains_tenants = new.all_tenants and not old.all_tenants
        gains_admin = new.admin_key and not old.admin_key
        if (gains_tenants or gains_admin) and not new.cluster_secret and self._has_router:
            raise UserError("a first key needs a restart, as no security.cluster_secret is in use")

    def _read_mounts(self) -> list[object]:
        file, folder = self._source.file, self._first.security.keys_path
        found: list[object] = [file and file.resolve()]
        for name in KEY_FILES if folder else ():
            with suppress(OSError):
                found.append((name, Path(folder or "", name).expanduser().read_bytes()))
        return found


def _is_live(key: str) -> bool:
    return f"{key}.".startswith(_LIVE)


def _differences(old: Config, new: Config) -> Iterator[str]:
    """Dotted keys, and never a value."""

    def walk(prefix: str, one: dict[str, Any], other: dict[str, Any]) -> Iterator[str]:
        for name in dict.fromkeys([*one, *other]):
            ours, theirs = one.get(name), other.get(name)
            if isinstance(ours, dict) and isinstance(theirs, dict):
                yield from walk(f"{prefix}{name}.", ours, theirs)
            elif ours != theirs:
                yield prefix + name

    return walk("", old.model_dump(), new.model_dump())
