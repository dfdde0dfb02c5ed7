"""Reading serve_config.yaml: defaults, overrides, encodings and error messages."""

import pytest

from mlx_fleet.cli.config.config_file import Overrides, default_path, load_settings
from mlx_fleet.cli.config.serve_schema import check_serve_config
from servicer.config import ConfigError

SHORT = """\
applications:
  - args:
      models:
        - model: org/name
          name: café
"""


@pytest.fixture
def load(home):
    def load(content, **overrides):
        path = home / "conf" / "fleet.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path, Overrides(**overrides))

    return load


def test_the_working_folders_config_comes_before_the_built_in_one(home):
    built_in = load_settings(None, Overrides())
    assert built_in.path == default_path()
    check_serve_config(built_in.serve)
    (home / "serve_config.yaml").write_text(SHORT)
    assert load_settings(None, Overrides()).fleet.models[0].name == "café"


def test_a_short_config_gets_rays_sections_from_the_default(load):
    default = load_settings(default_path(), Overrides())
    assert load(SHORT).serve == default.serve
    partial = load(
        SHORT + "http_options: {port: '8100'}\ngrpc_options: {grpc_servicer_functions: []}"
    )
    # Ray's own default host is every address.
    assert (partial.host, partial.http_port) == ("127.0.0.1", 8100)
    assert partial.serve["grpc_options"] == default.serve["grpc_options"]
    assert load("http_options: {port: 8100}").fleet == default.fleet


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_line_ends_and_byte_order_marks_change_nothing(load, encoding):
    assert load(SHORT.replace("\n", "\r\n").encode(encoding)) == load(SHORT)


def test_paths_start_at_the_files_folder_and_options_at_the_working_folder(load, home):
    (home / "conf/org/name").mkdir(parents=True)
    fleet = load(SHORT + "      api_keys_file: ../keys").fleet
    assert fleet.models[0].model == str(home / "conf/org/name")
    assert fleet.api_keys_file == str(home / "keys")
    assert load(SHORT, model="./here/").fleet.models[0].model == str(home / "here")


def test_options_override_the_file(load):
    settings = load(
        SHORT,
        model="hf.co/a/b",
        host="::1",
        http_port=1,
        grpc_port=2,
        enable_request_statistics=True,
    )
    assert [model.name for model in settings.fleet.models] == ["a/b"]
    assert (settings.host, settings.http_port, settings.grpc_port) == ("::1", 1, 2)
    assert settings.fleet.enable_request_statistics


def test_keys_that_yaml_would_alter_stay_as_written(load):
    keys = ["0123", "1_000", "0x1f", "12:30", "2025-13-45", "1.50", "42"]
    fleet = load(SHORT + f"      api_keys: [{', '.join(keys)}]").fleet
    assert [key.get_secret_value() for key in fleet.api_keys] == keys


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SHORT + "http_option: {}", "nearest known key is 'http_options'"),
        (SHORT + "http_options: {prot: 1}", "http_options: unknown key 'prot'"),
        (SHORT + "    import_pth: x", "applications.0: unknown key 'import_pth'"),
        (
            SHORT + "    deployments: [{name: a, autoscaling_config: {min_replica: 1}}]",
            "nearest known key is 'min_replicas'",
        ),
        (SHORT + "    api_keys: [sesame]", "'api_keys' belongs under `args`"),
        ("models: [org/name]", "'models' belongs under `args`"),
        (SHORT + "http_options: {port: eighty}", "http_options.port"),
        (SHORT + "grpc_options: {port: 70000}", "grpc_options.port"),
        (SHORT + "grpc_options: 9000", "grpc_options"),
        (SHORT + "          name: again", "Line 6 is not valid YAML: the key 'name' appears twice"),
        (SHORT + '      api_keys: ["sesame]', "Line 6"),
        (SHORT + "\tapi_keys: [sesame]", "spaces, not tabs"),
        (SHORT.replace("model: ", "model:\u00a0"), "Line 4 has a no-break space"),
        (SHORT + "  - name: other", "one entry"),
        (SHORT.encode("latin-1"), "UTF-8"),
        ("", "must hold keys"),
        ("a:\n" + "- " * 1000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_wrong_file_is_refused_with_the_location_and_no_secret(load, content, cause):
    with pytest.raises(ConfigError) as refusal:
        load(content)
    assert cause in str(refusal.value)
    assert "fleet.yaml" in str(refusal.value)
    assert "sesame" not in str(refusal.value)
