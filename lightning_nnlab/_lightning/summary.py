"""One summary for all the callbacks of a fit, on the console and in the loggers."""

import sys
from collections.abc import Sequence

from pytorch_lightning import Trainer

from lightning_nnlab._lightning import logs
from lightning_nnlab._report.findings import Verdict, as_markdown, as_text


def summarise(trainer: Trainer, verdicts: Sequence[Verdict], *, charts: bool = True) -> None:
    names = list(dict.fromkeys(x.name for x in verdicts if x.vouches))
    findings = [finding for x in verdicts for finding in x.findings]
    notes = list(dict.fromkeys(f"{x.name} ({'; '.join(x.notes)})" for x in verdicts if x.notes))
    results = [f"{x.name}: {line}" for x in verdicts for line in x.results]
    if not (plain := as_text(names, findings, notes, results)):
        return
    say(plain)
    if folder := logs.folder_in_use(trainer):
        say(f"This run's files are in {folder}")
    if (
        charts
        and names
        and (board := next(filter(None, (viewer.folder() for viewer in logs.viewers(trainer))), None))
    ):
        say(f"For the charts, open {board} in TensorBoard, at Custom Scalars and Images")
    logs.text(trainer, "findings", plain, as_markdown(names, findings, notes, results))


def say(text: str) -> None:
    """A console that cannot show σ must not end the run."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
