"""The steps that may need the network: the model's files and the SMG servicer's environment."""

import hashlib
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from servicer.config import ModelConfig
from servicer.models.source import fetch, model_files

ROOT = Path(__file__).resolve().parents[2]
STORE = ROOT / "benchmarks" / ".peers"
SMG_ENVIRONMENT = STORE / "smg"
SMG_PYTHON = SMG_ENVIRONMENT / "bin" / "python"


def has_gpu() -> bool:
    import mlx.core as mx

    return mx.default_device() == mx.gpu


def prepare_model(config: ModelConfig) -> Path:
    """The one folder that every contender loads."""
    source = fetch(config, weights=True).resolve()
    if has_gpu():
        return source
    # Half precision is many times slower on a CPU, and the peers have no option to convert it.
    files = model_files(source, config)
    stamps = repr([(str(path), path.stat().st_mtime_ns) for path in files])
    digest = hashlib.sha256(stamps.encode()).hexdigest()[:8]
    copy = STORE / "models" / f"{Path(config.model).name}-float32-{digest}"
    if not copy.is_dir():
        _write_float32(files, copy)
    return copy


def _write_float32(files: list[Path], folder: Path) -> None:
    import mlx.core as mx

    partial = folder.with_name(f"{folder.name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    for path in files:
        if path.suffix != ".safetensors":
            shutil.copyfile(path, partial / path.name)
            continue
        weights = {
            name: array.astype(mx.float32) if mx.issubdtype(array.dtype, mx.floating) else array
            for name, array in mx.load(str(path)).items()
        }
        mx.save_safetensors(str(partial / path.name), weights, {"format": "mlx"})
    partial.rename(folder)


def prepare_smg() -> None:
    """Install the SMG servicer apart, because it needs an older mlx-lm. MLX itself is the same."""
    mlx = "mlx[cpu]" if sys.platform == "linux" else "mlx"
    wanted = ["smg-grpc-servicer[mlx]>=0.14,<0.15", f"{mlx}=={version('mlx')}"]
    receipt = SMG_ENVIRONMENT / "installed.txt"
    if SMG_PYTHON.exists() and receipt.exists() and receipt.read_text().split() == wanted:
        return
    shutil.rmtree(SMG_ENVIRONMENT, ignore_errors=True)
    if uv := shutil.which("uv"):
        create = [uv, "venv", "--quiet", "--python", sys.executable]
        install = [uv, "pip", "install", "--python", SMG_PYTHON]
    else:
        create = [sys.executable, "-m", "venv"]
        install = [SMG_PYTHON, "-m", "pip", "install"]
    subprocess.run([*create, SMG_ENVIRONMENT], check=True)
    subprocess.run([*install, "--quiet", *wanted], check=True)
    receipt.write_text("\n".join(wanted))
