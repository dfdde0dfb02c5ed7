"""Prints what a decode step costs a GPU's host, beside mlx-lm's, and checks the bounds."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from benchmarks.step_cost.cases import (
    CASES,
    MAX_REQUEST_STALLS,
    MeasuredEngine,
    MeasuredStock,
    typical,
)
from benchmarks.step_cost.models import MODELS, write_model

STEPS_IN_A_TURN = 3


def measure(name: str, row_counts: list[int], rounds: int) -> bool:
    """Print the model's table rows, and return whether every bound is met."""
    is_met = True
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), name)
        engine, generator = MeasuredEngine(Path(folder), type(model)), MeasuredStock(model)
        for rows in row_counts:
            for title, case in CASES.items():
                if rows == 1 and title != "long, greedy":
                    continue
                own_passes, stock_passes = [], []
                # They take turns, so that a change in the host's speed reaches both.
                with engine.decoding(case, rows) as measure_own:
                    for _ in range(rounds):
                        own_passes += measure_own(STEPS_IN_A_TURN)
                        stock_passes += generator.measure(case.lengths, rows, STEPS_IN_A_TURN)
                own, stock = typical(own_passes), typical(stock_passes)
                figures = own.launches / stock.launches, own.python_s / stock.python_s, own.stalls
                bounds = case.bounds if rows > 1 else (1 - 1e-9, *case.bounds[1:])
                if name.endswith("-mtp"):  # the stock generator runs no head, so times differ
                    bounds = bounds[0], math.inf, bounds[2]
                meets = all(figure <= bound for figure, bound in zip(figures, bounds, strict=True))
                is_met &= meets
                launches = f"{own.launches} / {stock.launches} = {figures[0]:.2f}"
                python = f"{1e3 * own.python_s:.1f} / {1e3 * stock.python_s:.1f} = {figures[1]:.2f}"
                cells = name, title, rows, launches, python, own.stalls, "" if meets else "missed"
                print("", *cells, "", sep=" | ", flush=True)
        stalls = engine.stalls_of_a_request(8)
        verdict = "" if stalls <= MAX_REQUEST_STALLS else "missed"
        print("", name, "a request's start and end", 8, "", "", stalls, verdict, "", sep=" | ")
    return is_met and not verdict


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step_cost", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=4, help="default: 4")
    options = parser.parse_args()
    print("| Model | Work | Rows | Launches | Python, ms | Stalls | |\n" + "|---" * 7 + "|")
    missed = [name for name in options.models if not measure(name, options.rows, options.rounds)]
    sys.exit(f"A bound was missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
