import json
import os
import signal

import pytest

from cluster_api import hangup
from cluster_api.config.load import ConfigSource
from cluster_api.errors import UserError
from cluster_api.hangup import Hangup, HangupListener
from cluster_api.reload import ConfigReloader

SECURITY = {"api_key": "old", "admin_key": "admin", "cluster_secret": "inner"}


@pytest.fixture(autouse=True)
def own_handler():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


class Followed:
    def __init__(self, path, settings, **overrides):
        self.path, self.applied, self.said, self.now = path, [], [], 0
        path.write_text(json.dumps(settings))
        source = ConfigSource(path, overrides)
        self.reloader = ConfigReloader(source, "router", say=lambda _, text: self.said.append(text))
        self.reloader.subscribe(self.applied.append)

    def poll(self):
        self.now += 10
        self.reloader.poll(self.now)
        return self.reloader.config

    def hang_up(self, text):
        self.path.write_text(text if isinstance(text, str) else json.dumps(text))
        signal.raise_signal(signal.SIGHUP)
        return self.poll()

    @property
    def keys(self):
        tenants = self.poll().security.all_tenants.values()
        return [key.get_secret_value() for tenant in tenants for key in tenant.keys]


@pytest.fixture
def followed(tmp_path):
    return Followed(tmp_path / "baton.yaml", {"security": SECURITY})


def test_sighup_applies_keys_and_admission_and_names_what_must_wait(followed):
    security = {**SECURITY, "api_key": "new", "cluster_secret": "other"}
    config = followed.hang_up({"security": security, "admission": {"gather_share": 1}, "port": 9})
    assert followed.applied == [config] and followed.keys == ["new"]
    assert (config.admission.gather_share, config.port) == (1, 8000)
    assert config.security.cluster_secret.get_secret_value() == "inner"
    assert followed.said == [
        "Reloaded: security.api_key, admission.gather_share",
        "These wait for a restart: port, security.cluster_secret",
    ]


def test_flags_still_override_the_file(tmp_path):
    followed = Followed(tmp_path / "a.yaml", {}, **{"admission.max_queued_requests": 5})
    config = followed.hang_up({"admission": {"max_queued_requests": 6, "max_queued_tokens": 7}})
    assert (config.admission.max_queued_requests, config.admission.max_queued_tokens) == (5, 7)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no API key"),
        ({"security": {"api_key": "new"}}, "no admin key"),
        ("security: {api_key: s3cret, admin_key: [", "line 1"),
        ("security:\n  tenants: {red: s3cret}", "security.tenants.red"),
        ({"security": SECURITY, "admision": {}}, "did you mean admission"),
        ({"security": {"api_key": "inner", "admin_key": "admin"}}, "given twice"),
    ],
)
def test_a_bad_file_changes_nothing_and_shows_no_key(followed, text, cause):
    followed.hang_up(text)
    (said,) = followed.said
    assert "Reload refused" in said and cause in said and "s3cret" not in said
    assert (followed.applied, followed.keys) == ([], ["old"])


@pytest.mark.parametrize("name", ["api_key", "admin_key"])
def test_keys_are_not_turned_on_while_anyone_could_pose_as_a_gateway(tmp_path, name):
    followed = Followed(tmp_path / "a.yaml", {})
    followed.hang_up({"security": {name: "new"}})
    assert followed.applied == [] and "needs a restart" in followed.said[0]


def test_an_edit_in_place_waits_for_the_signal_and_a_swapped_link_does_not(followed):
    text = json.dumps({"security": {**SECURITY, "api_key": "new"}})
    followed.path.write_text(text)
    assert followed.keys == ["old"]
    followed.path.rename(target := followed.path.with_name("second.yaml"))
    followed.path.symlink_to(target)
    assert followed.keys == ["new"]


def test_a_mounted_secret_is_followed_as_the_kubelet_changes_it(tmp_path):
    def mount(version, files):
        (tmp_path / version).mkdir()
        (tmp_path / "..next").symlink_to(version)
        for name, data in files.items():
            (tmp_path / version / name).write_bytes(data)
        os.rename(tmp_path / "..next", tmp_path / "..data")
        for name in files:
            if not (tmp_path / name).is_symlink():
                (tmp_path / name).symlink_to(f"..data/{name}")

    secret = {"cluster-secret": b"inner"}
    mount("..1", {**secret, "api-key": b"one\n"})
    followed = Followed(tmp_path / "a.yaml", {"security": {"keys_path": str(tmp_path)}})
    assert followed.keys == ["one"]
    mount(
        "..2", {**secret, "api-key": b"\xef\xbb\xbftwo\r\n", "tenants": b'{"a": {"keys": ["3"]}}'}
    )
    assert followed.keys == ["two", "3"]
    mount("..3", {**secret, "api-key": b"", "tenants": b"{}"})
    assert followed.keys == followed.keys == ["two", "3"]
    assert len(followed.said) == 2 and f"{tmp_path}/api-key" in followed.said[1]


def test_a_folder_of_keys_that_is_not_there_stops_the_start(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        ConfigSource(overrides={"security.keys_path": str(tmp_path / "none")}).load()


@pytest.mark.parametrize(
    ("events", "is_nohup", "expected"),
    [
        ({10: "signal"}, False, [Hangup.RELOAD]),
        ({10: "cut"}, False, []),
        ({10: "cut", 11: "signal"}, False, [Hangup.STOP]),
        ({10: "signal", 11: "cut"}, False, [Hangup.RELOAD, Hangup.STOP]),
        ({10: "cut", 20: "signal"}, False, [Hangup.RELOAD]),
        ({10: "cut", 11: "signal"}, True, [Hangup.RELOAD]),
    ],
)
@pytest.mark.parametrize("after_cut", [(1, True), (50, False)], ids=["parent", "terminal"])
def test_sighup_stops_only_with_the_loss_of_a_terminal_or_parent(
    monkeypatch, events, is_nohup, expected, after_cut
):
    monkeypatch.setattr(hangup, "_read_ties", lambda: (50, True))
    signal.signal(signal.SIGHUP, signal.SIG_IGN if is_nohup else signal.SIG_DFL)
    listener, seen = HangupListener(), []
    for now in range(30):
        if events.get(now) == "signal":
            signal.raise_signal(signal.SIGHUP)
        elif events.get(now) == "cut":
            monkeypatch.setattr(hangup, "_read_ties", lambda: after_cut)
        seen.append(listener.poll(now))
    assert list(filter(None, seen)) == expected
