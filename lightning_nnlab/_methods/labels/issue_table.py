"""The table of label issues: which rows it has, and writing it out."""

import csv
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from fsspec.core import url_to_fs
from torch import Tensor

from lightning_nnlab._methods.labels.roster import Listing, Origins, listed
from lightning_nnlab._methods.labels.tracker import SampleTracker

_ROWS_AT_ONCE = 2**14
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


class LabelIssues(NamedTuple):
    """One entry for each training sample, the most suspect first, as in `label_issues.csv`.

    A sample that was never trained on, or whose label is ignored, comes last: its labels are -1 and its score NaN.
    """

    index: Tensor  # type: ignore[assignment]
    """The sample's position in the training dataset. For a stream, or with `sample_id=`, its id."""
    given: Tensor
    suggested: Tensor
    """Of a sample with several labels, those at its worst place. For regression, the value and the expected one."""
    score: Tensor
    """Higher is more suspect. Above 0, the network disputes the label."""
    flagged: Tensor
    path: list[str] | None = None
    """The sample's file, where the dataset has files."""
    id: list[str] | None = None
    """The sample's id, where ids are strings. `index` is then only a hash of it."""
    loader: Tensor | None = None
    """Which training loader it belongs to, where several have labels."""
    source_row: Tensor | None = None
    """The sample's row in your own dataset or table, behind any split."""
    source: Tensor | None = None
    """Which dataset that is, where several are joined."""
    given_name: list[str] | None = None
    suggested_name: list[str] | None = None
    """The names of the two classes, where the dataset, datamodule or module lists them."""
    tokens: Tensor | None = None
    """(samples, 5): the worst token and any other disputed ones, counted from 0 among those with labels, then -1."""
    region: Tensor | None = None
    """The worst region of a mask, as its top, left, bottom and right pixel. Absent if augmentation moves the masks."""
    tag: Tensor | None = None
    """The tag that is missing, if `given` is 0, or wrong, if it is 1."""
    tag_name: list[str] | None = None
    column: Tensor | None = None
    """Which of several real-valued targets it is."""


def ranking(tracker: SampleTracker, keys: Tensor) -> Tensor:
    """The order from most suspect to least. Samples with no score come last."""
    return torch.from_numpy(tracker.column("score", keys).neg_().numpy().argsort(kind="stable"))


def issues(
    tracker: SampleTracker, listing: Listing, origins: Origins, names: Mapping[int, str], *, by_id: bool
) -> LabelIssues:
    """`names` are the string ids, by their hashes."""
    keys = listed(tracker, listing)
    order = ranking(tracker, keys)
    index = (torch.cat([x.rows() for x in listing]) if listing and not by_id else keys)[order]
    loader = (
        torch.cat([torch.full_like(x.keys, x.loader) for x in listing])[order] if len(listing) > 1 else None
    )
    keys = keys[order]
    (score, _, flagged, _), labels = tracker.scores(keys), tracker.described(keys)
    named = (
        ["tag"] if "tag" in labels else [] if labels["given"].is_floating_point() else ["given", "suggested"]
    )
    return LabelIssues(
        index,
        score=score,
        flagged=flagged,
        path=None if origins.paths is None else [origins.paths[row] for row in order.numpy()],
        id=[names.get(key, "") for key in keys.tolist()] if names else None,
        loader=loader,
        source_row=None if origins.rows is None else origins.rows[order],
        source=None if origins.sources is None else origins.sources[order],
        **labels,  # type: ignore[arg-type]
        **{f"{name}_name": _named(labels[name], origins.classes) for name in named},  # type: ignore[arg-type]
    )


def _named(labels: Tensor, classes: Sequence[str]) -> list[str] | None:
    names = dict(enumerate(classes))
    return [names.get(label, "") for label in labels.tolist()] if names else None


def write_csv(table: LabelIssues, path: str) -> None:
    """Replace the file at `path` in one move, so that a reader or a crash never meets half of it."""
    system, target = url_to_fs(path)
    draft = f"{target}.{uuid.uuid4().hex[:8]}.tmp"
    system.makedirs(target.rpartition("/")[0], exist_ok=True)
    columns = {name: column for name, column in table._asdict().items() if column is not None}
    # A spreadsheet needs the byte-order mark to read UTF-8, and some programs stumble on it.
    is_ascii = all(all(map(str.isascii, x)) for x in columns.values() if isinstance(x, list))
    try:
        with system.open(
            draft, "w", encoding="ascii" if is_ascii else "utf-8-sig", errors="surrogateescape", newline=""
        ) as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(columns)
            for start in range(0, len(table.index), _ROWS_AT_ONCE):
                cells = (_cells(name, x[start : start + _ROWS_AT_ONCE]) for name, x in columns.items())
                writer.writerows(zip(*cells, strict=True))
        system.mv(draft, target)
    finally:
        remove(system.unstrip_protocol(draft))


def _cells(name: str, column: Any) -> Iterable[Any]:
    """A spreadsheet would run text that starts like a formula. With ./ in front, a path is still the same path."""
    if not isinstance(column, Tensor):
        guard = "./" if name == "path" else "'"
        return (guard + text if text.startswith(_FORMULA) else text for text in column)
    if column.ndim > 1:
        return (" ".join(str(x) for x in row if x >= 0) for row in column.tolist())
    return (f"{x:.6g}" for x in column.tolist()) if column.is_floating_point() else column.long().tolist()


def remove(path: str) -> None:
    system, target = url_to_fs(path)
    with suppress(FileNotFoundError):
        system.rm_file(target)
