"""`baton gateway`, `router`, `prefill` and `decode`: one component in this process."""

import os
from typing import Annotated

import typer
import uvloop

from baton.commands import options
from baton.launch.preflight import check_port, check_rdma
from baton.launch.ranks import run_ranks
from baton.launch.topology import read_topology, worker_flags
from baton.models import configured_model
from cluster_api.access import check_exposure
from cluster_api.config import Config
from cluster_api.exits import exit_now
from cluster_api.heap import permanent_objects
from cluster_api.reload import ConfigReloader
from cluster_api.telemetry import start_logging
from decode_worker.policy import StreamFirstPolicy
from decode_worker.profile import DECODE, fit_to_cluster
from engine_host.profile import RoleProfile
from prefill_worker.profile import PREFILL

MetricsPort = Annotated[int | None, typer.Option(help="The port of /metrics; 0 takes any.")]


def register(app: typer.Typer) -> None:
    app.command()(gateway)
    app.command()(router)
    for profile in (PREFILL, DECODE):
        _register_worker(app, profile)


def gateway(
    flags: options.VllmFlags = None,
    model: options.Model = None,
    host: options.Host = None,
    port: options.Port = None,
    routers: Annotated[list[str] | None, typer.Option("--router", help="HOST:PORT.")] = None,
    file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Run the HTTP APIs."""
    given = {"model": model, "host": host, "port": port, "gateway.routers": routers or None}
    reloader = ConfigReloader(options.config_source(file, settings, given), "gateway")
    config = reloader.config
    _prepare(config, "gateway", config.port)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    model_flags = configured_model(config, with_weights=False).frontend_flags()
    with permanent_objects():
        from gateway.main import serve_gateway

    own = [*config.vllm_args, *config.gateway.vllm_args, *(flags or ())]
    serve_gateway(reloader, [*model_flags, *own])


def router(
    host: options.Host = None,
    port: options.Port = None,
    workers: Annotated[list[str] | None, typer.Option("--worker", help="HOST:PORT.")] = None,
    metrics_port: MetricsPort = None,
    file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Run the gRPC service."""
    given = {"router.port": port, "router.workers": workers or None}
    source = options.config_source(
        file, settings, {"host": host, "router.metrics_port": metrics_port, **given}
    )
    reloader = ConfigReloader(source, "router")
    config = reloader.config
    _prepare(config, "router", config.router_port)
    from router.main import run_router

    uvloop.run(run_router(reloader))


def _register_worker(app: typer.Typer, profile: RoleProfile) -> None:
    @app.command(profile.role, help=f"Run one {profile.role} worker.")
    def worker(
        flags: options.VllmFlags = None,
        model: options.Model = None,
        host: options.Host = None,
        port: options.Port = None,
        name: Annotated[str | None, typer.Option(help="The start of its id.")] = None,
        metrics_port: MetricsPort = None,
        file: options.ConfigFile = None,
        settings: options.Settings = None,
    ) -> None:
        given = {"worker.port": port, "worker.name": name, "worker.metrics_port": metrics_port}
        config = options.read_config(file, settings, {"model": model, "host": host, **given})
        _prepare(config, config.worker.name or profile.role, config.worker.port)
        check_rdma(config)
        own = worker_flags(config, profile.role, flags or ())
        topology = read_topology(own)
        model_flags = configured_model(config).engine_flags()
        fitted = fit_to_cluster(profile, config)
        if topology.is_group:
            shared = [f"--set={setting}" for setting in settings or ()]
            shared += [f"--config={file}"] if file else []
            shared += [f"--model={config.model}", f"--host={config.host}"]
            run_ranks([profile.role, *shared], config, topology, flags or ())
        elif topology.is_follower:
            with permanent_objects():
                from engine_host.vllm_adapter.follower import run_follower

            run_follower(config, fitted, [*model_flags, *own])
        else:
            with permanent_objects():
                from decode_worker.roles import load_roles
                from engine_host.main import run_worker

            run_worker(
                config, fitted, StreamFirstPolicy(config.decode), load_roles, [*model_flags, *own]
            )
            exit_now(0)


def _prepare(config: Config, component: str, port: int) -> None:
    start_logging(config, component)
    check_exposure(config, component)
    check_port(config.host, port)
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if config.host.startswith("127."):
        # Or vLLM and gloo would listen on the machine's outside address.
        os.environ.setdefault("VLLM_HOST_IP", config.host)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
