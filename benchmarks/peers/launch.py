"""Runs a peer's module with the BLAS that mlx-fleet uses: `launch MODULE [ARGUMENT...]`.

It also runs in the peers' own environment, so it imports nothing that needs installing.
"""

import runpy
import sys

from servicer.blas import prefer_openblas

if __name__ == "__main__":
    prefer_openblas()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
