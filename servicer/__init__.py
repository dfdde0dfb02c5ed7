"""Everything that needs no Ray: the engine, request processing and the entrypoints."""

import os

from servicer.blas import prefer_openblas

# The choice of BLAS is fixed when mlx is first imported, and the tokenizer imports it too.
prefer_openblas()
# An M5 otherwise computes float32 at reduced precision.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
