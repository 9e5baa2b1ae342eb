"""Reading the configuration: a file, then the environment, then flags, each over the last."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cluster_api.config.root import Config
from cluster_api.errors import UserError

ENV_PREFIX = "BATON_"
# Names that are not settings: the file, the client's key, and what Kubernetes sets for a Service.
_OTHER_VARIABLES = re.compile(
    r"BATON_(CONFIG|API_KEY|ADMIN_KEY|URL|CA_FILE|SERVER_NAME)"
    r"|BATON_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP)\w*)"
)

KEY_FILES = ("api-key", "admin-key", "cluster-secret", "tenants")


@dataclass(frozen=True)
class ConfigSource:
    """What a command was given, so that it can read its configuration again."""

    path: Path | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def file(self) -> Path | None:
        return self.path or _named_file(os.environ)

    def load(self) -> Config:
        """Raises UserError."""
        return load_config(self.path, self.overrides)


def load_config(
    path: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Config:
    """`overrides` maps dotted keys to values; None means not given. Raises UserError."""
    path = path or _named_file(environment)
    values = read_settings(path) if path else {}
    origins: dict[str, str] = {}
    for name, text in environment.items():
        is_ours = name.startswith(ENV_PREFIX) and not _OTHER_VARIABLES.fullmatch(name)
        if is_ours and not (name.endswith("_PORT") and text.startswith("tcp://")):
            key = name.removeprefix(ENV_PREFIX).lower().replace("__", ".")
            _assign(values, key, text)
            origins[key] = name
    for key, value in (overrides or {}).items():
        if value is not None:
            _assign(values, key, value)
            origins[key] = "the command line"
    for key, file, value in _read_key_files(values):
        _assign(values, key, value)
        origins[key] = str(file)
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = (_describe(problem, origins, path) for problem in error.errors())
        raise UserError("; ".join(problems)) from None


def _named_file(environment: Mapping[str, str]) -> Path | None:
    return Path(environment["BATON_CONFIG"]) if environment.get("BATON_CONFIG") else None


def _read_key_files(values: dict[str, Any]) -> Iterator[tuple[str, Path, Any]]:
    """Each file in `security.keys_path`, with the setting that it gives."""
    security = values.get("security")
    given = security.get("keys_path") if isinstance(security, dict) else None
    if not isinstance(given, str | Path):
        return
    folder = Path(given).expanduser()
    if not os.path.isdir(folder):
        raise UserError(f"security.keys_path: {folder} is not a folder")
    for file in (folder / name for name in KEY_FILES):
        if os.path.lexists(file):
            value = read_settings(file) if file.name == "tenants" else _read_text(file).strip()
            yield f"security.{file.name.replace('-', '_')}", file, value


class _StrictLoader(yaml.SafeLoader):
    """YAML keeps the last of two equal keys, which would drop a setting silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"it repeats the key {key!r}")
        values[key] = value
    return values


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"cannot read {path}: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_json(text: str) -> bool:
    """YAML would read it too, unless it is indented with tabs."""
    return bool(re.match(r'\s*\{\s*"', text))


def read_settings(path: Path) -> dict[str, Any]:
    """YAML, JSON or TOML, not yet checked. Raises UserError."""
    text = _read_text(path)
    try:
        if path.suffix.lower() == ".toml":
            values = tomllib.loads(text)
        elif path.suffix.lower() == ".json" or (path.name == "tenants" and _is_json(text)):
            values = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            values = yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        # Its own text quotes the line, which may hold a key.
        marks = filter(None, (error.context_mark, error.problem_mark))
        where = " to ".join(f"line {mark.line + 1}, column {mark.column + 1}" for mark in marks)
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise _unreadable(path, text, f"{problem} ({where})") from None
    except (ValueError, yaml.YAMLError) as error:
        raise _unreadable(path, text, " ".join(str(error).split())) from None
    if values is not None and not isinstance(values, dict):
        raise UserError(f"{path} must hold keys and values")
    # A section with every line commented out reads as null.
    return {k: v for k, v in (values or {}).items() if v is not None or not _section((k,))}


def _unreadable(path: Path, text: str, problem: str) -> UserError:
    """Text that was copied from a web page can look right, and a parser blames another line."""
    before, odd_space, _ = text.partition("\N{NO-BREAK SPACE}")
    if odd_space:
        problem += f"; line {len((before + odd_space).splitlines())} has a no-break space (U+00A0)"
    return UserError(f"cannot read {path}: {problem}")


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise UserError(f"{key}: a list or a mapping must be JSON ({error})") from None
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(values.setdefault(section, {}), dict):
            raise UserError(f"cannot set {key}: {section} is not a section")
        values = values[section]
    values[name] = value


def _section(location: tuple[int | str, ...]) -> type[BaseModel] | None:
    model: type[BaseModel] = Config
    for name in location:
        known = model.model_fields.get(str(name))
        if not (known and isinstance(known.default, BaseModel)):
            return None
        model = type(known.default)
    return model


def _describe(problem: ErrorDetails, origins: Mapping[str, str], path: Path | None) -> str:
    location = problem["loc"]
    key = ".".join(map(str, location))
    related = (
        origins[k] for k in origins if f"{k}.".startswith(f"{key}.") or key.startswith(f"{k}.")
    )
    origin = next(related, path)
    named = f"{key} (from {origin})" if key and origin else key or "configuration"
    section = _section(location)
    if problem["type"] == "extra_forbidden":
        parent = _section(location[:-1])
        close = difflib.get_close_matches(str(location[-1]), parent.model_fields if parent else ())
        return f"unknown setting {named}" + (f": did you mean {close[0]}?" if close else "")
    if section and problem["type"] == "model_type":
        return f"{named} is a section, with the keys {', '.join(section.model_fields)}"
    # A secret, or a whole section that may hold one, is never echoed.
    is_plain = isinstance(problem["input"], str | int | float) and not re.search("key|secret", key)
    is_plain = is_plain and problem["type"] not in ("model_type", "dict_type")
    return f"{named}: {problem['msg']}" + (f", not {problem['input']!r}" if is_plain else "")
