"""What the monitors conclude, and the one summary that they print together."""

import html
import re
from collections.abc import Sequence
from typing import NamedTuple


class NNLabWarning(UserWarning):
    """A callback could not do its job, or found something that should not wait for the end of the fit."""


class CannotWork(ValueError):
    """The set-up is at fault, and the message has the remedy. A monitor warns with it, and is switched off."""


class Finding(NamedTuple):
    """One conclusion of a monitor."""

    kind: str
    """A fixed word to test for, such as `"stale"`. `"not_measured"` means that nothing is known."""
    subject: str
    """The layers or data concerned."""
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.evidence}; {self.remedy}"


class Verdict(NamedTuple):
    """What one callback has to say at the end of a fit."""

    name: str
    vouches: bool
    """Whether it measured the run, so that having no finding means something."""
    findings: Sequence[Finding]
    notes: Sequence[str]
    """What did not apply."""
    results: Sequence[str] = ()
    """Figures to show whatever they are."""


def _sections(monitors: Sequence[str], findings: Sequence[Finding]) -> list[tuple[str, list[Finding]]]:
    """What was found, then what could not be looked at, each under its heading."""
    found = [finding for finding in findings if finding.kind != "not_measured"]
    unknown = [finding for finding in findings if finding.kind == "not_measured"]
    count = f"{len(found)} finding{'s' * (len(found) > 1)}" if found else "No findings"
    scope = ", in what was measured" if unknown and not found else ""
    source = f" from {', '.join(monitors)}" if monitors else ""
    sections = [(f"{count}{source}{scope}", found)] if monitors or found else []
    return [*sections, ("Not measured", unknown)] if unknown else sections


def _quiet_line(notes: Sequence[str]) -> list[str]:
    return [f"Not applicable: {', '.join(notes)}"] if notes else []


def as_text(
    monitors: Sequence[str],
    findings: Sequence[Finding],
    notes: Sequence[str] = (),
    results: Sequence[str] = (),
) -> str:
    """The summary. `notes` says what did not apply to this run."""
    lines = list(results)
    for heading, items in _sections(monitors, findings):
        lines += [heading, *(f"  - {item}" for item in items)]
    return "\n".join([*lines, *_quiet_line(notes)])


def as_markdown(
    monitors: Sequence[str],
    findings: Sequence[Finding],
    notes: Sequence[str] = (),
    results: Sequence[str] = (),
) -> str:
    def plain(text: str) -> str:
        """Layer and file names are the user's text, and must not be read as markup."""
        return re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))

    blocks = list(map(plain, results))
    for heading, items in _sections(monitors, findings):
        lines = [f"- **{plain(x.subject)}**: {plain(x.evidence)}; {plain(x.remedy)}" for x in items]
        blocks += [heading, "\n".join(lines)]
    return "\n\n".join(filter(None, [*blocks, *map(plain, _quiet_line(notes))]))
