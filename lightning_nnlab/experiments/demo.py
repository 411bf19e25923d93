"""`nnlab demo`: the comparison of `nnlab compare` on the embedded digits."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from lightning_nnlab import LabelNoise, MemorizationMonitor
from lightning_nnlab.experiments.compare import compare
from lightning_nnlab.experiments.report import Run

CONFIG = Path(__file__).with_name("demo.yaml")
_SHOWN = 5
_SHADES = " .+#"

_INTRODUCTION = """\
Handwritten digits arrive in rounds, and a fifth of the training labels are wrong.
When more arrive, should the network start again, carry on, shrink and perturb its weights, or use Retrain?
"""


def _wrong_labels(run: Run) -> Iterator[str]:
    """What MemorizationMonitor flagged, scored against the labels that LabelNoise changed."""
    callbacks = {type(callback): callback for callback in run.callbacks}
    if not {MemorizationMonitor, LabelNoise} <= callbacks.keys():
        return
    issues = callbacks[MemorizationMonitor].label_issues()
    flagged = set(issues.index[issues.flagged].tolist())
    wrong = set(callbacks[LabelNoise].corrupted().index.tolist())
    yield (
        f"In the shrink-and-perturb run of seed {run.seed}, MemorizationMonitor flagged {len(flagged)} labels.\n"
        f"{len(flagged & wrong)} of them are among the {len(wrong)} that were made wrong. The most suspect:"
    )
    columns = []
    for index, given, suggested in zip(issues.index[:_SHOWN], issues.given, issues.suggested, strict=False):
        image, true = run.dataset[int(index)]
        shades = image.mean(dim=0).mul(len(_SHADES) - 1).round().long().tolist()
        drawing = ["".join(_SHADES[shade] * 2 for shade in row) for row in shades]
        columns.append([*drawing, f"  labelled {given}", f"  suggested {suggested}", f"  truly {true}"])
    yield "\n".join("".join(cell.ljust(16) for cell in row).rstrip() for row in zip(*columns, strict=True))


def main(argv: Sequence[str]) -> None:
    print(_INTRODUCTION, flush=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The network is too small to need more, and the figures then repeat.
    try:
        comparison = compare(["--config", str(CONFIG), "--retrain_epochs=4", *argv], name="demo")
    finally:
        torch.set_num_threads(threads)
    first = comparison.by_method()["shrink_and_perturb"][0]
    print(comparison.table(), *_wrong_labels(first), comparison.where_to_look(), sep="\n\n")
