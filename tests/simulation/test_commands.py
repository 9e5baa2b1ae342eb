"""`baton simulate` and `baton plan`, and the planner's search."""

import json
import re
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from baton.commands import plan, simulate
from baton.simulation.hardware import read_hardware
from baton.simulation.planner import Planner
from baton.simulation.report import advice_in_words
from baton.simulation.results import SimulationTargets, summarise
from baton.simulation.scenario import ClusterShape
from cluster_api.errors import UserError

SMALL = "--sessions=3", "--turns=2", "--scale=0.1"


def invoke(module, *arguments):
    module.register(app := typer.Typer())
    given = [*SMALL, *map(str, arguments)]
    return CliRunner().invoke(app, given, catch_exceptions=False, env={"COLUMNS": "200"})


def test_every_policy_is_simulated_and_labelled_so():
    result = json.loads(invoke(simulate, "--json").stdout)
    assert result["simulated"] is True
    assert list(result["policies"]) == ["baton", "attention-only", "sticky", "round-robin"]
    assert {figures["num_requests"] for figures in result["policies"].values()} == {6}
    assert invoke(simulate, "--policy=sticky").stdout.startswith("Simulated, not measured")


def test_the_same_input_gives_the_same_figures():
    assert invoke(simulate, "--json").stdout == invoke(simulate, "--json").stdout


def test_a_thousand_workers():
    run = invoke(simulate, "--prefill=250", "--decode=750", "--policy=baton", "--json")
    assert json.loads(run.stdout)["policies"]["baton"]["attainment"] == 1


def test_settings_reach_the_simulated_router():
    flags = "--prefill=0", "--decode=1", "--scale=1", "--ramp-seconds=0", "--policy=baton", "--json"
    run = invoke(simulate, *flags, "--set=admission.max_queued_requests=0")
    assert json.loads(run.stdout)["policies"]["baton"]["num_refused"] > 0


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (simulate, ["--decode=999"], "at most 1000 workers"),
        (simulate, ["--decode=0"], "--decode must be at least 1"),
        (simulate, ["--policy=best"], "not 'best'"),
        (simulate, ["--pool=1,5TB"], "such as 512GB"),
        (simulate, ["--scale=nan"], "--scale must be above 0"),
        (simulate, ["--scale=900"], "no request fits"),
        (simulate, ["--hardware=absent.yaml"], "cannot read absent.yaml"),
        (simulate, ["--hardware=a.yaml", "--url=http://127.0.0.1:1"], "not both"),
        (plan, ["--attainment=90"], "at most 1"),
        (plan, ["--plot=plan.txt"], "--plot takes a .png"),
    ],
)
def test_bad_input_is_refused_with_the_reason(module, arguments, message):
    with pytest.raises(UserError, match=message):
        invoke(module, *arguments)


def test_a_hardware_file_sets_both_roles_or_one(tmp_path):
    path = tmp_path / "hardware.yaml"
    path.write_text("prefill_token_seconds: 2e-5\ndecode:\n  capacity_bytes: 8GB\n")
    hardware = read_hardware(path)
    assert hardware.prefill.prefill_token_seconds == hardware.decode.prefill_token_seconds == 2e-5
    assert (hardware.prefill.capacity_bytes, hardware.decode.capacity_bytes) == (6e10, 8e9)
    path.write_text("prefill:\n  step_tokens: 0\n")
    with pytest.raises(UserError, match=r"prefill\.step_tokens"):
        read_hardware(path)


def test_light_traffic_is_advised_one_colocated_worker_with_a_plot(tmp_path):
    run = invoke(plan, f"--plot={tmp_path / 'plan.svg'}", "--json")
    result = json.loads(run.stdout)
    assert (run.exit_code, result["simulated"], result["advised"]) == (0, True, "colocated")
    assert (result["colocated"]["num_decode"], result["colocated"]["pool_bytes"]) == (1, 0)
    assert "advised: 1 colocated" in (tmp_path / "plan.svg").read_text()


def test_targets_that_no_cluster_meets_fail_the_plan(tmp_path):
    run = invoke(plan, f"--plot={tmp_path / 'plan.svg'}", "--inter-token-target=0.001")
    assert run.exit_code == 1 and "Relax the targets." in run.stdout
    assert re.search(r"Of (\d+) requests .*: 0 late first tokens, \1 slow answers", run.stdout)
    assert re.search(r"Of (\d+) requests .*\nNo size cures \1 of the misses", run.stdout)


def test_a_plan_shows_its_progress_its_gpus_and_its_assumptions(tmp_path):
    run = invoke(plan, f"--plot={tmp_path / 'plan.svg'}")
    assert (
        "Tried 1 colocated" in run.stderr and "1 prefill + 1 decode workers, 16 GPUs" in run.stdout
    )
    assert "assumed for B300s, not measured" in run.stdout


def reaching(attainment):
    return replace(summarise([], SimulationTargets(1, 1)), attainment=attainment, num_requests=502)


@pytest.mark.parametrize(("num_fewer_good", "is_clear"), [(4, False), (40, True)])
def test_a_lead_of_a_few_requests_is_no_clear_difference(num_fewer_good, is_clear):
    def run(shape):
        return reaching((454 - num_fewer_good * (not shape.num_prefill)) / 502)

    assert Planner(run, 0.9).advise(8).is_clear == is_clear


@pytest.mark.parametrize(
    ("num_colocated", "best", "verdict"),
    [
        (50, ClusterShape(10, 20, 1 << 40), "Disaggregation does better"),
        (29, ClusterShape(0, 29, 1 << 40), "A colocated deployment"),
        (30, ClusterShape(0, 30, 1 << 40), "No clear difference"),
    ],
)
def test_the_planner_finds_the_fewest_workers_and_the_least_pool(num_colocated, best, verdict):
    def run(shape):
        is_split_enough = shape.num_prefill >= 10 and shape.num_decode >= 20
        is_enough = is_split_enough if shape.num_prefill else shape.num_decode >= num_colocated
        return reaching(float(is_enough and shape.pool_bytes >= 10**12))

    advice = Planner(run, 0.9).advise(256)
    assert advice.best == best and verdict in advice_in_words(advice, 0.9)
