"""Print one table of time ratios, each from contenders that took turns in one run.

A section can be narrowed to one network or part, as in `fits:tiny`.
"""

import argparse
import logging
import warnings
from importlib import import_module

SECTIONS = ("fits", "peers", "ranks", "functions", "layers", "loading", "commands", "growth")

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("sections", nargs="*", default=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS))
    chosen = parser.parse_args().sections
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print("| What | Input | Against | Ratio (spread) | Target | Note |\n|---|---|---|---|---|---|")
    for section in chosen:
        name, *only = section.split(":")
        for row in import_module(f"benchmarks.speed.{name}").rows(*only):
            print(row, flush=True)
