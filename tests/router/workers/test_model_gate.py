from dataclasses import replace

import pytest

from cluster_api.config import Config
from cluster_api.keys import pack_tokens
from cluster_api.model_identity import describe_mismatch, identify_model
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.proto.worker_pb2 import Hello, Report
from router.scheduling.dispatcher import Dispatcher, Ticket
from router.workers.fleet import Fleet, WorkerHandle
from router.workers.model_gate import ModelGate

CONFIG = {"model_type": "kimi_k3", "text_config": {"num_hidden_layers": 93, "hidden_size": 7168}}
VOCABULARY = {"a": 0, "b": 1}
OLD = identify_model(CONFIG, VOCABULARY)
NEW = OLD | {"vLLM version": "99.0"}


class Router:
    def __init__(self):
        self.fleet, self.commands = Fleet(), []
        self.gate, self.dispatcher = ModelGate(self.fleet), Dispatcher(Config(), self.fleet)

    def add(self, name, identity, role="decode", weights="one"):
        sizes = {"max_tokens": 4096, "max_running": 64, "max_step_tokens": 512}
        hello = Hello(worker_id=name, role=role, tensor_parallel_size=1, **sizes)
        hello.traits["weights"] = weights
        hello.model_identity.update(identity)
        self.fleet.join(worker := WorkerHandle(name, hello, self.commands.append))
        self.fleet.on_report(worker, Report(hello=hello, load={"capacity_bytes": 1 << 30}))

    def serving(self):
        return [status.id for status in self.fleet.statuses() if status.state == "ready"]

    def plans(self, route="ROUTE_AUTO", **fields):
        plans = []
        for token in range(6):
            request = GenerateRequest(packed_token_ids=pack_tokens([token] * 9), route=route)
            ticket = Ticket(request, plans.append, plans.append, weights="one")
            self.dispatcher.submit(replace(ticket, **fields))
        return plans


@pytest.fixture
def router():
    return Router()


@pytest.mark.parametrize(
    ("identity", "words"),
    [
        (identify_model(CONFIG, {"a": 1, "b": 0}), "its tokenizer is"),
        (identify_model({"model_type": "gpt2", "n_layer": 12}, VOCABULARY), "is gpt2 (12 layers)"),
        (NEW, "its vLLM version is 99.0, and the gateway's is 0."),
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_worker_of_another_model_stays_out_of_rotation_and_says_why(
    router, identity, words, is_first
):
    if is_first:
        router.add("odd", identity)
    with router.gate.connect(OLD) as model:
        if not is_first:
            router.add("odd", identity)
        assert words in router.gate.explain_absence(model, GenerateRequest())
        router.add("right", OLD)
        assert not router.gate.explain_absence(model, GenerateRequest())
    assert router.serving() == ["right"] and words in router.fleet.statuses()[0].detail
    assert {plan.decode for plan in router.plans()} == {"right"}
    assert not any(command.HasField("distrust") for command in router.commands)


def test_other_weights_of_the_same_model_serve(router):
    resaved = identify_model(CONFIG | {"transformers_version": "9"}, {"b": 1, "a": 0})
    with router.gate.connect(OLD):
        router.add("old", OLD)
        router.add("tuned", resaved, weights="two")
    assert router.serving() == ["old", "tuned"]
    assert not describe_mismatch(identify_model(CONFIG, None), OLD)


def test_in_an_upgrade_each_gateway_gets_only_its_own_workers(router):
    router.add("new", NEW)
    router.add("old", OLD)
    with router.gate.connect(NEW) as new:
        with router.gate.connect(OLD) as old:
            assert router.serving() == ["new", "old"]
            for name, model in ("new", new), ("old", old):
                plans = router.plans(foreign_ids=model.foreign_ids)
                assert {plan.decode for plan in plans} == {name}
        assert router.serving() == ["new"]
    with router.gate.connect(OLD):
        assert router.serving() == ["old"]


@pytest.mark.parametrize(
    ("avoided", "pair"), [({"p", "a"}, ("q", "b")), ({"p", "q", "a"}, (None, "b"))]
)
def test_request_keeps_away_from_the_ends_of_its_failed_pulls(router, avoided, pair):
    for name in "abpq":
        router.add(name, OLD, "decode" if name in "ab" else "prefill")
    plans = router.plans("ROUTE_DISAGGREGATED", avoided=frozenset(avoided))
    assert {(plan.prefill, plan.decode) for plan in plans} == {pair}
    assert all(plan.decode in "ab" for plan in router.plans(avoided=frozenset("abp")))
