"""What the monitors conclude, and the one summary that they print together."""

import html
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple


class NNLabWarning(UserWarning):
    """A callback could not do its job, or found something that should not wait for the end of the fit."""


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


def _heading(monitors: Sequence[str], findings: Sequence[Finding]) -> str:
    count = f"{len(findings)} finding{'s' * (len(findings) > 1)}" if findings else "No findings"
    return f"{count} from {', '.join(monitors)}"


def as_text(monitors: Sequence[str], findings: Sequence[Finding]) -> str:
    items = [
        textwrap.fill(str(finding), 110, initial_indent="  - ", subsequent_indent="    ")
        for finding in findings
    ]
    return "\n".join([_heading(monitors, findings), *items])


def as_markdown(monitors: Sequence[str], findings: Sequence[Finding]) -> str:
    def plain(text: str) -> str:
        """Layer and file names are the user's text, and must not be read as markup."""
        return re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))

    items = [
        f"- **{plain(item.subject)}**: {plain(item.evidence)}; {plain(item.remedy)}" for item in findings
    ]
    return "\n".join([_heading(monitors, findings), "", *items])
