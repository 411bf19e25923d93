"""The verdict on labels in every set-up of label_rows.py, with wrong labels and with clean ones.

    python -m benchmarks.label_scorecard CIFAR10_FOLDER CIFAR10N_CSV AG_NEWS_CSV FASHION_MNIST [--rows ...]

Each training's logits are kept in --folder, so a change to the tracker is judged again in seconds. The pretrained and
text rows need timm and transformers. `--cleanlab` needs that package, and trains five more times for each noisy run.
"""

import argparse
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from sklearn.metrics import average_precision_score, precision_recall_curve
from sklearn.model_selection import StratifiedKFold

from benchmarks._cifar import spread
from benchmarks.label_rows import ROWS, predict, train
from lightning_nnlab._methods.labels import label_findings, probabilities
from lightning_nnlab.functional import SampleTracker


def kept(path, compute):
    if not path.exists():
        torch.save(compute(), path)
    return torch.load(path)


def replay(steps, labels, trains=True):
    """The tracker after these steps, and the kinds of its findings."""
    tracker = SampleTracker()
    for epoch in dict.fromkeys(step[0] for step in steps):
        for _, ids, logits in (step for step in steps if step[0] == epoch):
            tracker.update(ids, logits, labels[ids])
        summary = tracker.end_epoch(trains=trains)
    return tracker, kinds_of(tracker, summary)


def kinds_of(tracker, summary):
    found = label_findings.findings(tracker, summary, None, 0, (0.0, 0), "", "", ())
    return [kind for kind, finding in found if finding]


def out_of_fold(row, x, labels, classes, seed):
    logits = torch.empty(len(x), classes)
    for rest, held in StratifiedKFold(5, shuffle=True, random_state=seed).split(labels, labels):
        logits[held] = predict(train(row, x[rest], labels[rest], classes, seed)[0], x[held])
    return logits


def f1(flagged, wrong):
    return 2 * int((flagged & wrong).sum()) / int(flagged.sum() + wrong.sum())


def figures(name, seed, is_clean, paths):
    """`None` for a row that has no such run."""
    row = ROWS[name]
    x, true, given = row.data(paths, seed)
    if not (row.has_control if is_clean else (true != given).any()):
        return None
    labels, classes = true if is_clean else given, int(true.max()) + 1
    stem = paths.folder / f"{name}_{'clean' if is_clean else 'noisy'}_{seed}"
    if row.held_out:  # the network trains on the given labels in either case
        (x, held), (taught, _), (_, labels), (_, true) = (y.chunk(2) for y in (x, given, labels, true))
        steps = [(0, torch.arange(len(held)), predict(train(row, x, taught, classes, seed)[0], held))]
    else:
        steps = kept(stem.with_suffix(".pt"), lambda: train(row, x, labels, classes, seed)[1])
    tracker, kinds = replay(steps, labels, not row.held_out)
    ids, wrong = torch.arange(len(labels)), labels != true
    score, _, flagged, _ = tracker.scores(ids)
    found = {kind: kind in kinds for kind in ("wrong_labels", "inconclusive")}
    found["Flagged, %"] = 100 * float(flagged.float().mean())
    if is_clean:
        shares = labels[flagged].bincount(minlength=classes) / labels.bincount()
        return found | {"Of one class, %": 100 * float(shares.max())}
    score, margin = (values.nan_to_num(-1e9) for values in (score, -tracker.dynamics(ids).margin))
    precision, recall, _ = precision_recall_curve(wrong, score)
    found |= {
        "Wrong, %": 100 * float(wrong.float().mean()),
        "F1": f1(flagged, wrong),
        "Best F1": max(2 * precision * recall / (precision + recall + 1e-12)),
        "Average precision": average_precision_score(wrong, score),
        "Of the mean margin": average_precision_score(wrong, margin),
    }
    if classes > 256:
        with mock.patch.object(probabilities, "fits_whole", lambda *_: True):
            found["With every class kept"] = average_precision_score(
                wrong, replay(steps, labels)[0].scores(ids).score
            )
    if paths.cleanlab:
        from cleanlab.filter import find_label_issues
        from cleanlab.rank import get_label_quality_scores

        folds = partial(out_of_fold, row, x, labels, classes, seed)
        logits = steps[0][2] if row.held_out else kept(stem.with_suffix(".folds"), folds)
        held_out = labels.numpy(), logits.double().softmax(1).numpy()
        found["cleanlab's"] = average_precision_score(wrong, -get_label_quality_scores(*held_out))
        found["cleanlab's F1"] = f1(torch.tensor(find_label_issues(*held_out, n_jobs=1)), wrong)
    return found


def cell(values, is_clean):
    """Findings are counted. A clean control is judged by its worst seed."""
    if isinstance(values[0], bool):
        return f"{sum(values)} of {len(values)}"
    return f"{max(values):.1f}" if is_clean else spread(values, 2)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("cifar", "labels", "news", "fashion"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12, 13, 14], help="screen below 10")
    parser.add_argument("--cleanlab", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("nnlab_logs/labels"))
    paths = parser.parse_args()
    paths.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for is_clean in (False, True):
        heading, columns = "Clean labels" if is_clean else "Wrong labels", []
        for name in paths.rows:
            if runs := list(filter(None, (figures(name, seed, is_clean, paths) for seed in paths.seeds))):
                if list(runs[0]) != columns:
                    print(f"\n| {heading} | {' | '.join(columns := list(runs[0]))} |")
                cells = (cell([run[column] for run in runs], is_clean) for column in columns)
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
