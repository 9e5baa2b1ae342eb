"""Two versions of the weights on real workers."""

import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.answers import complete, prompt_of
from tests.support.cluster import baton, wait_for

pytestmark = pytest.mark.engine

PATH, NEW = "/v1/cluster/rollout", "tuned-2"


@pytest.fixture
def old(rig):
    """The first version's name. One decode worker runs the second."""
    file, replaced = rig.folder / "config.json", rig.workers("decode")[0]
    original = file.read_text()
    config = json.loads(original)
    config.setdefault("worker", {})["weights_id"] = NEW
    try:
        file.write_text(json.dumps(config))
        rig.strike(replaced["id"])
        wait_for(lambda: replaced["id"] not in rig.view())
        rig.await_whole()
    finally:
        file.write_text(original)
    yield replaced["traits"]["weights"]
    rig.strike(replaced["id"])
    wait_for(lambda: all(each["traits"].get("weights") != NEW for each in rig.view().values()))


class Agent:
    def __init__(self, rig, session_id=None):
        self._rig, self._salt, self._prompt = rig, secrets.token_hex(8), prompt_of(20)
        self._fields = {"prompt_cache_key": session_id} if session_id else {}
        self.versions = []
        self.take_turn()

    def take_turn(self):
        answer = complete(self._rig, self._prompt, salt=self._salt, max_tokens=2, **self._fields)
        self._prompt = [*self._prompt, *answer.tokens, 33]
        self.versions.append(answer.headers["x-baton-weights"])


def test_a_rollout_to_a_tenth_and_to_all_and_back_fails_nothing_and_moves_no_session(rig, old):
    live, stopping = [], threading.Event()

    def play(first):
        while not stopping.wait(0.05):
            for agent in live[first::2]:
                agent.take_turn()

    def phase(name, num_new):
        """The versions of its new sessions. Two of each version play on until the end."""
        with ThreadPoolExecutor(4) as threads:
            ids = [f"{name}-{n}" if n % 2 else None for n in range(num_new)]
            agents = list(threads.map(lambda each: Agent(rig, each), ids))
        for version in (old, NEW):
            live.extend([agent for agent in agents if agent.versions == [version]][:2])
        counts = [(agent, len(agent.versions)) for agent in live]

        def have_played():
            for player in players:
                assert not player.done(), player.exception()
            return all(len(agent.versions) > count + 1 for agent, count in counts)

        wait_for(have_played, 90, "every live session to take a turn")
        return [agent.versions[0] for agent in agents]

    def command(*arguments):
        run = baton("rollout", *arguments, f"--url={rig.url}")
        assert run.returncode == 0, run.stderr
        return run.stdout

    def shares():
        return {each["weights"]: each["percent"] for each in rig.http.get(PATH).json()["versions"]}

    with ThreadPoolExecutor(2) as background:
        players = [background.submit(play, first) for first in range(2)]
        try:
            assert phase("before", 6) == [old] * 6
            assert "10%" in command("tuned=10")
            assert 0 < phase("tenth", 40).count(NEW) < 14
            assert rig.http.post(PATH, json={"percents": {"lost": 5}}).status_code == 400
            rig.http.post(PATH, json={"percents": {NEW: 100}}).raise_for_status()
            assert phase("all", 6) == [NEW] * 6
            router = rig.pid("router")
            rig.strike("router")
            wait_for(lambda: rig.pid("router") != router and len(rig.view()) == 3)
            wait_for(lambda: rig.http.get(PATH).is_success, what="the gateway's link to it")
            assert shares() == {old: 0, NEW: 100}
            assert phase("restarted", 2) == [NEW] * 2
            shown = json.loads(command("--rollback", "--json"))["versions"]
            assert phase("back", 6) == [old] * 6
        finally:
            stopping.set()
    for player in players:
        player.result()
    assert [len(set(agent.versions)) for agent in live] == [1] * len(live)
    assert [(each["weights"], each["percent"]) for each in shown] == [(old, 100), (NEW, 0)]
    assert all(each["first_token"]["p50"] > 0 == each["failed"] for each in shown)
    assert rig.metric("baton_version_requests_total", weights=NEW, outcome="answered") > 0
