"""Nothing that a release offered is gone. Each file here lists one release's surface."""

from pathlib import Path

from tests.support.surface import surface


def test_all_that_was_released_is_still_there(tiny_model):
    released = {
        line
        for path in Path(__file__).parent.glob("*.txt")
        for line in path.read_text().splitlines()
    }
    kinds = {line.split()[0].partition(".")[0] for line in released}
    assert kinds == {
        "python",
        "command",
        "config",
        "rpc",
        "route",
        "status",
        "record",
        "models",
        "metric",
    }
    assert sorted(released - surface(tiny_model())) == []
