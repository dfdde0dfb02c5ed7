from servicer.config import parse_config
from servicer.engine.local_backend import LocalBackend
from tests.support.adapters import write_adapter


def test_a_models_adapters_count_in_its_share_of_the_memory(tiny_model, tmp_path):
    write_adapter(tmp_path / "tuned", tiny_model(), seed=0, rank=64)
    model = {"model": str(tiny_model())}

    def shares(**settings):
        models = [{**model, "name": "first", **settings}, {**model, "name": "second"}]
        engines = LocalBackend(parse_config({"models": models}))._engines
        return [sum(engine._memory_limits) for engine in engines.values()]

    first, second = shares()
    assert first == second
    first, second = shares(adapters={"tuned": str(tmp_path / "tuned")})
    assert first > second
