import pytest
from typer.testing import CliRunner

from mlx_fleet.cli.bench import workloads
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.main import app
from tests.support.encoders import write_encoder


def bench(*arguments):
    result = CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(autouse=True)
def briefly(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workloads, "DECODED_TOKENS", 3)
    monkeypatch.setattr(workloads, "LONG_TOKENS", (100, 100))


@pytest.mark.parametrize("kind", ["plain", "sliding"])
def test_the_table_has_both_speeds_for_each_workload_and_no_path(tiny_model, kind):
    result = bench("--model", tiny_model(kind))
    facts, _, _, _, *rows = result.stdout.strip().split("\n")
    assert facts.startswith(f"{kind} on ")
    assert str(tiny_model(kind)) not in result.stdout
    cells = {title: figures for _, title, *figures, _ in (row.split("|") for row in rows)}
    assert len(cells) == 10
    assert {" Prefill 100 tokens ", " 32 streams, prompts of 100 tokens "} < cells.keys()
    for figures in cells.values():
        ours, theirs, ratio = (float(figure.replace(",", "")) for figure in figures)
        assert ratio == pytest.approx(ours / theirs, rel=0.02, abs=0.01)
    assert "3 of 3: mlx-lm" in result.stderr


def test_a_model_of_the_config_has_its_settings_and_what_does_not_fit_is_left_out(
    tiny_model, tmp_path
):
    model = f"{{model: {tiny_model()}, name: small, kv_cache_budget: 4MB}}"
    (tmp_path / "serve_config.yaml").write_text(f"applications: [{{args: {{models: [{model}]}}}}]")
    assert bench("--model", "small").stdout.count("too little memory") == 2


def test_an_encoder_is_refused(tmp_path):
    with pytest.raises(CommandError, match="does not generate text"):
        bench("--model", write_encoder(tmp_path / "encoder"))
