"""The results of `nnlab compare`, as a table, a figure and mean curves in TensorBoard."""

import os
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from shutil import which
from typing import Any

from torch.utils.tensorboard import SummaryWriter

_COLOURS = {
    "scratch": "#555555",
    "warm_start": "#d55e00",
    "shrink_and_perturb": "#0072b2",
    "scaled_scratch": "#009e73",
    "retrain": "#cc79a7",
}


def tensorboard_command(folder: Path) -> str:
    # Outside an activated environment, TensorBoard is beside the interpreter but not on the PATH.
    beside = which("tensorboard", path=Path(sys.executable).parent)
    program = beside if beside and not which("tensorboard") else "tensorboard"
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    command = join([program, "--logdir", str(folder)])
    return f"To see the curves and every callback's charts, run:\n\n{command}"


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * max(3, width) for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


@dataclass
class Run:
    """One method and seed: its final accuracy, validation accuracy by epoch, callbacks and training set."""

    method: str
    seed: int
    accuracy: float
    curve: dict[int, float]
    callbacks: list[Any] = field(default_factory=list)
    dataset: Any = None


def _spread(values: list[float], sign: str = "") -> str:
    mean = f"{100 * statistics.mean(values):{sign}.1f}"
    return f"{mean} ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else mean


@dataclass
class Comparison:
    folder: Path
    split: str
    round_sizes: list[int]
    epochs_per_round: int
    shrink: float
    perturb: float
    runs: list[Run] = field(default_factory=list)
    retrain_epochs: float | None = None

    def by_method(self) -> dict[str, list[Run]]:
        return {run.method: [other for other in self.runs if other.method == run.method] for run in self.runs}

    def label(self, method: str) -> str:
        short = (
            f", {self.retrain_epochs:g} epochs in place of {self.epochs_per_round}"
            if self.retrain_epochs
            else ""
        )
        return {
            "scratch": "From scratch",
            "warm_start": "Warm start",
            "retrain": f"Retrain{short}",
            "shrink_and_perturb": f"Shrink {self.shrink:g}, perturb {self.perturb:g}",
            "scaled_scratch": f"From scratch, weights × {self.shrink:g}",
        }[method]

    def table(self) -> str:
        """A Markdown table in per cent: means ± standard deviations, with differences paired by seed."""
        measure = "Test accuracy" if self.split == "test" else "Validation accuracy"
        rows = [["Start of each round", f"{measure}, %", "Against scratch", "Each seed"]]
        methods = self.by_method()
        for method, runs in methods.items():
            gaps = [run.accuracy - base.accuracy for run, base in zip(runs, methods["scratch"], strict=True)]
            gap = "" if method == "scratch" else _spread(gaps, "+")
            each = " ".join(f"{100 * run.accuracy:.1f}" for run in runs)
            rows.append([self.label(method), _spread([run.accuracy for run in runs]), gap, each])
        return markdown_table(rows)

    def where_to_look(self) -> str:
        return f"The figure is {self.folder / 'accuracy.png'}\n{tensorboard_command(self.folder)}"

    def write(self) -> None:
        """Save `results.md` and `accuracy.png`, and log one mean curve per method."""
        from matplotlib.figure import Figure

        (self.folder / "results.md").write_text(self.table() + "\n", encoding="utf-8")
        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        settled: list[float] = []
        best = 0.0
        for method, runs in self.by_method().items():
            epochs = [epoch + 1 for epoch in runs[0].curve]
            seeds = [[100 * run.curve[epoch - 1] for run in runs] for epoch in epochs]
            mean = [statistics.mean(values) for values in seeds]
            late = [2 * ((epoch - 1) % self.epochs_per_round + 1) > self.epochs_per_round for epoch in epochs]
            settled += compress(mean, late)
            best = max(best, *map(max, seeds))
            is_short = method == "retrain" and self.retrain_epochs is not None
            style = ".:" if is_short else "-"  # it rests for most of each round
            axes.plot(epochs, mean, style, color=_COLOURS[method], label=self.label(method))
            low, high = list(map(min, seeds)), list(map(max, seeds))
            axes.fill_between(epochs, low, high, color=_COLOURS[method], alpha=0.15, linewidth=0)
            # The tag sorts first, so this chart is the one that TensorBoard opens on.
            with SummaryWriter(self.folder / method / "mean") as writer:
                for epoch, value in zip(epochs, mean, strict=True):
                    writer.add_scalar("accuracy/validation_by_epoch", value, epoch)
        for index, size in enumerate(self.round_sizes):
            start = index * self.epochs_per_round + 0.5
            axes.axvline(start, color="#bbbbbb", linewidth=0.8)
            axes.text(start, 1.01, f" {size:,}", transform=axes.get_xaxis_transform(), fontsize=9)
        # A model that has just started over scores near chance. Those points would flatten the rest.
        axes.set_ylim(max(0, min(settled, default=0) - 3), best + 0.5)
        axes.set_title("Training images so far", fontsize=9, loc="left", pad=18)
        axes.set(xlabel="Epoch", ylabel="Validation accuracy, %\n(mean and range over seeds)")
        axes.locator_params(axis="x", integer=True, steps=[1, 2, 5, 10])
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(
            loc="outside lower center", ncols=3 if len(self.by_method()) > 4 else 4, frameon=False, fontsize=9
        )
        figure.savefig(self.folder / "accuracy.png", dpi=110)
