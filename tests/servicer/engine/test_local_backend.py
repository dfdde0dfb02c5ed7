from servicer.config import parse_config
from servicer.engine.local_backend import LocalBackend
from tests.support.adapters import write_adapter


async def test_a_models_adapters_count_in_its_share_of_the_memory(tiny_model, tmp_path):
    write_adapter(tmp_path / "tuned", tiny_model(), seed=0, rank=64)
    model = {"model": str(tiny_model())}

    async def shares(**settings):
        models = [{**model, "name": "first", **settings}, {**model, "name": "second"}]
        backend = LocalBackend(parse_config({"models": models}))
        try:
            await backend.start()
            return [sum(engine.memory_held) for engine in backend._engines.values()]
        finally:
            await backend.stop()

    first, second = await shares()
    assert first == second
    first, second = await shares(adapters={"tuned": str(tmp_path / "tuned")})
    assert first > second
