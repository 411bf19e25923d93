"""`nnlab demo`: the comparison of `nnlab compare` on the embedded digits."""

from collections.abc import Sequence
from pathlib import Path

import torch

from lightning_nnlab.experiments.compare import compare

CONFIG = Path(__file__).with_name("demo.yaml")

_INTRODUCTION = """\
Handwritten digits arrive in rounds, and a fifth of the training labels are wrong.
When more arrive, should the network start again, carry on, or shrink and perturb its weights?
"""


def main(argv: Sequence[str]) -> None:
    print(_INTRODUCTION, flush=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The network is too small to need more, and the figures then repeat.
    try:
        comparison = compare(["--config", str(CONFIG), *argv], name="demo")
    finally:
        torch.set_num_threads(threads)
    print(f"{comparison.table()}\n\n{comparison.where_to_look()}")
