"""What programs can rely on, found by introspection, as one line of text for each fact."""

import inspect
import pkgutil
import tomllib
import types
import typing
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import typer.main
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from prometheus_client import REGISTRY
from pydantic import BaseModel

from baton.cli import build_app as build_cli
from cluster_api import proto
from cluster_api.config import Config
from gateway.app import build_app

ROOT = Path(proto.__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def source_files():
    packages = PROJECT["tool"]["importlinter"]["root_packages"]
    return sorted(path for package in packages for path in (ROOT / package).rglob("*.py"))


def commands():
    for name, command in typer.main.get_command(build_cli()).commands.items():
        yield f"baton {name}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"baton {name} ARGUMENT{index + 1}" for index in range(len(arguments)))
        for option in (each for each in command.params if each not in arguments):
            value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
            for flag in (*option.opts, *option.secondary_opts):
                yield f"baton {name} {flag}{value}"
            if option.envvar:
                yield f"baton {name} {option.opts[0]} reads ${option.envvar}"
    for path in (ROOT / "benchmarks").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        if find_spec(module):
            yield f"python -m {module.removesuffix('.__main__')}"


def routes():
    def walk(router):
        for route in router.routes:
            if included := getattr(route, "original_router", None):
                yield from walk(included)
            else:
                yield from (f"{method} {route.path}" for method in route.methods)

    return walk(build_app(Config(), None, None))


def settings():
    return _schema_facts(Config.model_json_schema())


def helm_values():
    def walk(values, prefix):
        for name, value in values.items():
            yield prefix + name
            if isinstance(value, dict):
                yield from walk(value, f"{prefix}{name}.")

    folder = ROOT / "deploy/helm"
    yield from walk(yaml.safe_load((folder / "values.yaml").read_text()), "")
    yield from _schema_facts(yaml.safe_load((folder / "values.schema.json").read_text()))


def _schema_facts(root):
    """Each path in a JSON schema, with every type and every choice that it takes."""

    def walk(node, path):
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            target = root
            for step in node["$ref"].split("/")[1:]:
                target = target[step]
            yield from walk(target, path)
        for option in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            yield from walk(option, path)
        kinds = node.get("type", [])
        if "properties" not in node:
            yield from (f"{path}: {k}" for k in ([kinds] if isinstance(kinds, str) else kinds))
        yield from (f"{path} = {choice!r}" for choice in node.get("enum", ()))
        for name, child in node.get("properties", {}).items():
            yield from walk(child, f"{path}.{name}".lstrip("."))
        yield from walk(node.get("additionalProperties"), f"{path}.*")
        yield from walk(node.get("items"), f"{path}[]")

    return walk(root, "")


def metrics():
    for path in source_files():
        # The text only chooses what to import. Adapters define no metric, and would load vLLM.
        if "from prometheus_client" in path.read_text() and "vllm_adapter" not in path.parts:
            import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    for collector in list(REGISTRY._collector_to_names):
        labels = getattr(collector, "_labelnames", ())
        for family in collector.collect():
            if family.name.startswith("baton_"):
                yield f"{family.name}: {family.type}"
                yield from (f"{family.name}{{{label}}}" for label in labels)
                for sample in family.samples:
                    yield from (f"{family.name}{{{k}={sample.labels[k]}}}" for k in labels)


def protobuf():
    def of_enum(enum):
        return (f"{enum.full_name}.{value.name} = {value.number}" for value in enum.values)

    def of_message(message):
        yield message.full_name
        for field in message.fields:
            named = field.message_type or field.enum_type
            scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            label = "repeated " if field.is_repeated else "optional " if field.has_presence else ""
            kind = named.full_name if named else scalar
            yield f"{field.full_name} = {field.number}: {label}{kind}"
        for nested in message.nested_types:
            yield from of_message(nested)
        for enum in message.enum_types:
            yield from of_enum(enum)

    for module in pkgutil.iter_modules(proto.__path__):
        if not module.name.endswith("_pb2"):
            continue
        file = import_module(f"{proto.__name__}.{module.name}").DESCRIPTOR
        for message in file.message_types_by_name.values():
            yield from of_message(message)
        for enum in file.enum_types_by_name.values():
            yield from of_enum(enum)
        for service in file.services_by_name.values():
            for call in service.methods:
                given = "stream " * call.client_streaming + call.input_type.full_name
                returned = "stream " * call.server_streaming + call.output_type.full_name
                yield f"{call.full_name}({given}) -> {returned}"


def entry_points():
    project = PROJECT["project"]
    for group, entries in {"scripts": project["scripts"], **project["entry-points"]}.items():
        for name, target in entries.items():
            if callable(pkgutil.resolve_name(target)):
                yield f"{project['name']} {group} {name}"
    yield from (f"{project['name']}[{extra}]" for extra in project["optional-dependencies"])


def python_names(public, taken):
    """The signatures of `public` and of their members, and the constructors of `taken`.

    A type goes by its name in these lists, so a class may move while its old name imports it.
    """
    found = {name: _resolve(name) for name in (*public, *taken)}
    found = {name: value for name, value in found.items() if value is not None}
    names = {value: name for name, value in found.items()}
    for name, value in found.items():
        yield name
        if hasattr(value, "DESCRIPTOR"):
            continue  # its fields are among the protobuf facts
        if not (inspect.isclass(value) and issubclass(value, BaseModel)):  # likewise settings
            yield from _signature_facts(name, value, names)
        for member, code in public_members(value) if name in public else ():
            yield f"{name}.{member}"
            yield from _signature_facts(f"{name}.{member}", code, names)


def public_members(value):
    for name, member in inspect.getmembers(value) if inspect.isclass(value) else ():
        code = member.fget if isinstance(member, property) else member
        if not name.startswith("_") and inspect.isfunction(code) and not hasattr(BaseModel, name):
            yield name, code


def annotations(code):
    is_built = inspect.isclass(code) and inspect.isfunction(code.__init__)
    try:
        return typing.get_type_hints(code.__init__ if is_built else code)
    except NameError:  # a dataclass's `__init__` cannot see its module's names
        return typing.get_type_hints(code)


def _signature_facts(name, code, names):
    hints = annotations(code)
    parameters = [p for p in inspect.signature(code).parameters.values() if p.name != "self"]
    for index, parameter in enumerate(parameters):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"#{index + 1}"
        for kind in _alternatives(hints.get(parameter.name, typing.Any)):
            yield f"{name} takes {place} {parameter.name}: {_type_name(kind, names)}"
        is_optional = parameter.default is not parameter.empty
        yield f"{name} {'can omit' if is_optional else 'requires'} {parameter.name}"
    if not inspect.isclass(code):
        yield f"{name} returns {_type_name(hints.get('return', typing.Any), names)}"


def _resolve(name):
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _alternatives(kind):
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def _type_name(kind, names):
    if isinstance(kind, list):
        return f"[{', '.join(_type_name(each, names) for each in kind)}]"
    if len(options := _alternatives(kind)) > 1:
        return " | ".join(_type_name(each, names) for each in options)
    if origin := typing.get_origin(kind):
        return _type_name(origin, names) + _type_name(list(typing.get_args(kind)), names)
    if kind in (None, type(None)):
        return "None"
    if getattr(kind, "_is_protocol", False):  # a caller's own class fits it by these, not by name
        return f"object with {'/'.join(name for name, _ in public_members(kind))}"
    if hasattr(kind, "DESCRIPTOR"):
        return kind.DESCRIPTOR.full_name
    return names.get(kind) or getattr(kind, "__name__", repr(kind))


FINDERS: dict[str, Callable] = {
    "commands": commands,
    "routes": routes,
    "settings": settings,
    "Helm values": helm_values,
    "metrics": metrics,
    "protobuf": protobuf,
    "entry points": entry_points,
}
