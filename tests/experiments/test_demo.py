import re
import shlex
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_nnlab.cli import main


def test_one_seed_shows_the_gap_and_all_five_callbacks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    main(["demo", "--seeds=1"])
    lines = capsys.readouterr().out.splitlines()

    scratch, warm, shrunk = (
        float(line.split("|")[2]) for line in [x for x in lines if x.startswith("|")][2:5]
    )
    assert warm + 2 < min(scratch, shrunk)
    (retrained,) = (
        float(x.split("|")[2]) for x in lines if x.startswith("| Retrain, 4 epochs in place of 10")
    )
    assert retrained > warm

    found = re.search(r"flagged (\d+) labels. (\d+) of them are among the (\d+) ", " ".join(lines))
    flagged, right, wrong = map(int, found.groups())
    assert right > 0.8 * flagged and right > 0.7 * wrong

    program, _, folder = shlex.split(lines[-1])
    assert Path(program).stem == "tensorboard"
    events = EventAccumulator(f"{folder}/shrink_and_perturb/seed_0").Reload()
    groups = {tag.partition("/")[0] for tag in events.Tags()["scalars"]}
    assert groups >= {"shrink_and_perturb", "step_decay", "label_noise", "alignment", "batch_norm"}
    assert events.Scalars("shrink_and_perturb/events")[-1].value == 2
