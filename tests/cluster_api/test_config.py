import pytest

from cluster_api.config.load import load_config
from cluster_api.errors import UserError

YAML = "port: 9000\ndecode:\n  count: 2\n  vllm_args: [--tensor-parallel-size, 2]\n"


def load(folder, content, name="baton.yaml", overrides=None, **environment):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(path, overrides, environment)


def test_flags_override_the_environment_which_overrides_the_file(tmp_path):
    config = load(
        tmp_path, YAML, overrides={"port": 9002}, BATON_PORT="9001", BATON_DECODE__COUNT="3"
    )
    assert (config.port, config.decode.count) == (9002, 3)
    assert config.decode.vllm_args == ["--tensor-parallel-size", "2"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", YAML.replace("\n", "\r\n")),
        ("a.yaml", YAML.encode("utf-8-sig")),
        ("a.yaml", YAML.encode("utf-16")),
        ("a.yaml", YAML + "transfer:\n  # lanes: 4\n"),
        ("a.toml", 'port = 9000\n[decode]\ncount = 2\nvllm_args = ["--tensor-parallel-size", 2]'),
        ("a.json", '{"port":9000,"decode":{"count":2,"vllm_args":["--tensor-parallel-size",2]}}'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert load(tmp_path, content, name) == load(tmp_path, YAML)


@pytest.mark.parametrize(
    ("content", "environment", "message"),
    [
        ("decode:\n  cuont: 2", {}, "unknown setting decode.cuont .*did you mean count"),
        ("decode:\n  count: 0", {}, "decode.count .*greater than 0, not 0"),
        ("decode: 2", {}, "decode .*is a section"),
        ("port: 1\nport: 2", {}, "line 2 repeats the key 'port'"),
        ("pool:\n  memory_bytes: 1,5GB", {}, "pool.memory_bytes .*such as 1.5GB.*not '1,5GB'"),
        ("transfer:\n  window_bytes: 8 MiB each", {}, "transfer.window_bytes .*such as 1.5GB"),
        ("transfer:\n  window_bytes: 1 KB", {}, "transfer.window_bytes .*65536"),
        ("- port", {}, "must hold keys and values"),
        ("port: [", {}, "cannot read"),
        ("port: 1\nmodel:\xa0a\nhost: b", {}, "line 2 has a no-break space"),
        ("", {"BATON_PROT": "1"}, r"prot \(from BATON_PROT\): did you mean port"),
        ("", {"BATON_TRANSFER__PROTOCOL": "udp"}, "transfer.protocol .*'tcp'.*not 'udp'"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, environment, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content, **environment)


def test_json_may_not_repeat_a_key_either(tmp_path):
    with pytest.raises(UserError, match="repeats the key 'port'"):
        load(tmp_path, '{"port": 1, "port": 2}', "a.json")


def test_variables_that_kubernetes_sets_for_a_service_are_not_settings():
    injected = {"BATON_PORT": "tcp://10.0.0.1:80", "BATON_ROUTER_SERVICE_HOST": "10.0.0.1"}
    assert load_config(environment=injected).port == 8000


def test_the_keys_that_client_commands_read_are_not_settings():
    environment = {"BATON_API_KEY": "key", "BATON_ADMIN_KEY": "admin"}
    assert load_config(environment=environment) == load_config(environment={})
