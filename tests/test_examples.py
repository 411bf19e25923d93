"""Every script in examples/ runs as it stands."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests import kit

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_example(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert list(Path().rglob("events.out.tfevents.*")), "it left nothing to look at in TensorBoard"


@pytest.mark.filterwarnings("ignore")
def test_the_nightly_script_through_ten_nights_of_mixed_changes(capsys):
    tonight = runpy.run_path(str(EXAMPLES[0].with_name("nightly_retraining.py")))["tonight"]
    (images, labels), (held, answers) = kit.digits()[0].tensors, kit.digits()[1].tensors
    names, true = dict(enumerate("bcdefghijk")), labels.tolist()
    table = {row: (true[row] + (row % 20 == 0)) % 9 for row in range(700) if true[row] < 9}

    def add(rows, classes=9):
        table.update({row: true[row] for row in rows if true[row] < classes})

    def slide():
        add(range(1000, 1150), 10)
        for row in sorted(table)[:150]:
            del table[row]

    def reorder():
        for row in sorted(table, key=table.get):
            table[row] = table.pop(row)

    edits = [
        (None, 12),
        (lambda: add(range(700, 850)), 2),
        (None, 0),
        (lambda: add(range(0, 700, 20)), 2),  # corrections
        (reorder, 0),
        (lambda: add(range(1000), 10), 2),  # a new class
        (lambda: names.update({5: "a"}), 2),  # which now sorts first
        (slide, 2),
        (lambda: [table.pop(row) for row in list(table)[::30]], 2),
        (lambda: (names.update({0: "z"}), add(range(1150, 1280), 10)), 2),
        (None, 0),
    ]
    torch.manual_seed(0)
    done = 0
    for edit, epochs in edits:
        edit and edit()
        with kit.our_warnings() as said:
            model = tonight(images[list(table)].flatten(1), [names[x] for x in table.values()], Path("job"))
        out, saved, done = capsys.readouterr().out, torch.load("job/model.ckpt"), done + epochs
        assert saved["epoch"] + 1 == done and not said and "finding" not in out
        assert ("has not changed" in out, "previous model's" in out) == (epochs == 0, epochs == 2)
        torch.testing.assert_close(saved["state_dict"], model.state_dict(), atol=0, rtol=0)
        classes = sorted({names[x] for x in table.values()})
        predicted = [classes[at] for at in model.net.eval()(held.flatten(1)).argmax(1)]
        right = [
            x == names[y] for x, y in zip(predicted, answers.tolist(), strict=True) if names[y] in classes
        ]
        assert sum(right) / len(right) > 0.9
