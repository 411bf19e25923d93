"""Finding planted errors in labels for tokens, pixels and tags, and in real numbers, against cleanlab with five folds.

    PYTHONPATH=.venv/peers python -m benchmarks.label_tasks NLTK_CORPORA DIAMONDS_CSV FASHION_MNIST [--rows ...]

NLTK_CORPORA holds conll2000, conll2002 and reuters, unpacked. The diamonds are ggplot2's. cleanlab's scores are kept
in --folder. Every row also runs with its true labels.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from sklearn.model_selection import KFold

from benchmarks.label_rows import predict
from benchmarks.label_scorecard import cell, f1, kept, kinds_of
from benchmarks.task_rows import ROWS, train
from lightning_nnlab.functional import SampleTracker


def cleanlab_scores(row, x, labels, seed):
    """Higher is more suspect."""
    from cleanlab.multilabel_classification import rank as tags
    from cleanlab.regression import rank as regression
    from cleanlab.segmentation import rank as pixels
    from cleanlab.token_classification import rank as tokens

    folds = list(KFold(5, shuffle=True, random_state=seed).split(x))
    parts = [predict(train(row, x[rest], labels[rest], seed, like=labels), x[held]) for rest, held in folds]
    outputs = torch.cat(parts)[np.concatenate([held for _, held in folds]).argsort()]
    if row.task == "tokens":
        pairs = [
            (y[y >= 0].tolist(), z[y >= 0].softmax(1).numpy()) for y, z in zip(labels, outputs, strict=True)
        ]
        quality = tokens.get_label_quality_scores(*map(list, zip(*pairs, strict=True)))[0]
    elif row.task == "pixels":
        quality = pixels.get_label_quality_scores(labels.numpy(), outputs.softmax(1).numpy(), verbose=False)[
            0
        ]
    elif row.task == "tags":
        quality = tags.get_label_quality_scores(
            [y.nonzero()[:, 0].tolist() for y in labels], outputs.sigmoid().numpy()
        )
    else:
        quality = regression.get_label_quality_scores(labels.numpy(), outputs[:, 0].numpy())
    return -torch.tensor(quality)


def figures(name, seed, paths):
    row, found = ROWS[name], {}
    x, true, given = row.data(paths, torch.Generator().manual_seed(seed))
    wrong = (true != given).view(len(x), -1).any(1)
    for labels in (given, true):
        tracker, summaries = SampleTracker(task=row.task), []

        def observe(ids, outputs, tracker=tracker, labels=labels):
            tracker.update(ids, outputs, labels[ids], inputs=x[ids])

        train(row, x, labels, seed, observe, lambda t=tracker, kept=summaries: kept.append(t.end_epoch()))
        (score, _, flagged, _), kinds = tracker.scores(), kinds_of(tracker, summaries[-1])
        if labels is true:
            found |= {
                "Clean: wrong_labels": "wrong_labels" in kinds,
                "Clean: flagged, %": 100 * float(flagged.float().mean()),
            }
            continue
        peer = kept(paths.folder / f"{name}_{seed}.pt", partial(cleanlab_scores, row, x, given, seed))
        found |= {
            "Average precision": average_precision_score(wrong, score),
            "cleanlab's": average_precision_score(wrong, peer),
            "wrong_labels": "wrong_labels" in kinds,
            "Wrong, %": 100 * float(wrong.float().mean()),
            "Flagged, %": 100 * float(flagged.float().mean()),
            "F1": f1(flagged, wrong),
        }
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("corpora", "diamonds", "fashion"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12], help="screen below 10")
    parser.add_argument("--folder", type=Path, default=Path("nnlab_logs/tasks"))
    paths = parser.parse_args()
    paths.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name in paths.rows:
        runs = [figures(name, seed, paths) for seed in paths.seeds]
        if name == paths.rows[0]:
            print(f"| Row | {' | '.join(runs[0])} |")
        cells = (cell([run[column] for run in runs], column.startswith("Clean")) for column in runs[0])
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
