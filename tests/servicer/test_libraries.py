"""The process-wide effects of importing and patching MLX's libraries. Each test has a process."""

import subprocess
import sys

import pytest

from tests.support.encoders import write_encoder

OPEN_MODELS = """
import os, sys, time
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
# A thread that has used MLX can abort the process if it ends while Python is finalising.
os._exit(0)
"""
SET_LIMIT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[1]), int(sys.argv[2])))
"""
PRINT_LIMIT = """
assert "mlx_lm.utils" in sys.modules
print(*resource.getrlimit(resource.RLIMIT_NOFILE))
"""
IMPORT_ENGINE = """
from servicer.libraries import keep_open_file_limit
keep_open_file_limit()
keep_open_file_limit()
import servicer.engine.model_runner.caches
"""
# The ways in which a process that runs no engine, such as the ingress, first imports mlx-lm.
FIND_ARCHITECTURE = """
from servicer.models.architecture import model_classes
model_classes({"model_type": "llama"})
"""
LOAD_TOKENIZER = """
from pathlib import Path
from servicer.models.tokenizer import load_tokenizer
load_tokenizer(Path(sys.argv[3]), trust_remote_code=False)
"""
INSTALL_PATCHES = """
import importlib
import mlx.core as mx
generate = importlib.import_module("mlx_lm.generate")

def patched():
    return mx.fast.scaled_dot_product_attention, generate.maybe_set_recommended_wired_limit

stock = patched()
import servicer.engine.async_engine, servicer.engine.distributed.worker
from servicer.engine.model_runner.patches import install_patches
assert patched() == stock
install_patches()
install_patches()
attention, set_wired_limit = patched()
assert attention.original is stock[0] and set_wired_limit is not stock[1]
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
    assert run(SET_LIMIT + IMPORT_ENGINE + PRINT_LIMIT, *before.split()).strip() == after


@pytest.mark.parametrize("script", [FIND_ARCHITECTURE, LOAD_TOKENIZER], ids=["model", "tokenizer"])
def test_reading_a_models_files_keeps_the_open_file_limit(script, tiny_model):
    assert run(SET_LIMIT + script + PRINT_LIMIT, 3000, 4000, tiny_model()).strip() == "3000 4000"


def test_mlx_is_patched_by_a_call_and_only_once_and_not_by_importing_the_engine():
    run(INSTALL_PATCHES)
