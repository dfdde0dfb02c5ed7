"""What the first import of mlx-lm and transformers does. Each test needs a new process."""

import subprocess
import sys

import pytest

from tests.support.encoders import write_encoder

OPEN_MODELS = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from servicer.config import ModelConfig
from servicer.models.architecture import transformers_defaults
from servicer.processing.served_model import open_model

def first_use(number, folder):
    time.sleep(number * 0.02)
    assert open_model(ModelConfig(model=folder)).name == folder
    assert transformers_defaults({"model_type": "llama"})

sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(8) as pool:
    list(pool.map(first_use, range(8), sys.argv[1:] * 4))
"""
IMPORT_ENGINE = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[1]), int(sys.argv[2])))
import servicer.engine.model_runner.caches
print(*resource.getrlimit(resource.RLIMIT_NOFILE))
"""


def run(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_several_models_open_at_once_in_a_new_process(tiny_model, tmp_path):
    run(OPEN_MODELS, tiny_model(), write_encoder(tmp_path / "bert"))


@pytest.mark.parametrize(
    ("before", "after"), [("3000 4000", "3000 4000"), ("256 4000", "2048 4000")]
)
def test_importing_mlx_lm_never_lowers_the_open_file_limit(before, after):
    assert run(IMPORT_ENGINE, *before.split()).strip() == after
