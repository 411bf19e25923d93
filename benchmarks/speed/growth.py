"""Ten times the samples, layers and steps, and the memory of one event and of one very wide layer."""

import contextlib
import io
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from benchmarks.speed.fits import SINGLE, trainer
from benchmarks.speed.networks import WORKLOADS, Classifier, deep
from benchmarks.speed.timing import Ratio, Row
from lightning_nnlab.data.images import collate
from lightning_nnlab.functional import shrink_and_perturb_
from lightning_nnlab.models.networks import mlp

TINY = WORKLOADS["tiny"]


def peak_rise(work):
    """Megabytes by which `work` raises this process's resident memory at its peak. It needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")

    def read(field):
        return next(
            int(x.split()[1])
            for x in Path("/proc/self/status").read_text().splitlines()
            if x.startswith(field)
        )

    before = read("VmRSS")
    work()
    return (read("VmHWM") - before) / 1e3


def everything():
    return [callback for make in SINGLE.values() for callback in make()]


def fit(network, images, epochs, callbacks):
    """Seconds, megabytes, and the bytes of the callbacks' state in a checkpoint."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        loader, start = DataLoader(images, 32, shuffle=True, collate_fn=collate), time.perf_counter()
        megabytes = peak_rise(
            lambda: trainer(TINY, folder, callbacks, max_epochs=epochs).fit(Classifier(network), loader)
        )
        seconds = time.perf_counter() - start
    torch.save([callback.state_dict() for callback in callbacks], saved := io.BytesIO())
    return seconds, megabytes, saved.tell()


def measure(kind, size):
    warnings.simplefilter("ignore")
    fit(TINY.build(), TINY.images(5), 2, everything())  # loads the libraries' code
    if kind == "event":
        model = WORKLOADS["resnet50"].build()
        return peak_rise(lambda: shrink_and_perturb_(model)), max(p.nbytes for p in model.parameters()) / 1e6
    if kind == "wide":
        images = TINY._replace(shape=(1, 250, 200)).images(5)
        return fit(mlp(50_000, 10, [256], batch_norm=True), images, 1, everything() if size else [])
    network = deep(100 * size) if kind == "layers" else TINY.build()
    steps, epochs = {"samples": (300 * size, 2), "layers": (5, 1), "steps": (100, 4 * size)}[kind]
    return fit(network, TINY.images(steps), epochs, everything())


def once(value):
    return Ratio(value, value, value)


def rows():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:

        def fresh(*arguments):
            return pool.submit(measure, *arguments).result()

        for kind, span in (
            ("samples", "9,600 to 96,000"),
            ("layers", "100 to 1,000"),
            ("steps", "400 to 4,000"),
        ):
            small, large = fresh(kind, 1), fresh(kind, 10)
            note = f"memory {small[1]:.0f} to {large[1]:.0f} MB, "
            note += f"state {small[2] / 1e3:,.0f} to {large[2] / 1e3:,.0f} kB"
            yield Row(
                "Every callback at once",
                f"{span} {kind}",
                "the smaller fit",
                once(large[0] / small[0]),
                10,
                note,
            )
        rise, largest = fresh("event", 1)
        yield Row(
            "`shrink_and_perturb_`, memory",
            "ResNet-50",
            "its largest tensor",
            once(rise / largest),
            None,
            f"{rise:.0f} MB",
        )
        bare, ours = fresh("wide", 0), fresh("wide", 1)
        yield Row(
            "Every callback at once, memory",
            "50,000 inputs × 256",
            "a bare fit",
            once(ours[1] / bare[1]),
            None,
            f"{ours[1] - bare[1]:.0f} MB more",
        )
