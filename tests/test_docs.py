"""Every snippet in the README and docs runs: Python in one namespace for each page, commands cut short."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset

from lightning_nnlab.cli import main
from tests import kit

ROOT = Path(__file__).parents[1]
FILES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_SHORT = ["--trainer.limit_train_batches=2", "--trainer.limit_val_batches=1", "--trainer.accelerator=cpu"]
_ROUNDS = [*_SHORT, "--data.epochs_per_round=1", "--seeds=1"]
CUTS = {
    "fit": [*_SHORT, "--trainer.max_epochs=1", "--trainer.check_val_every_n_epoch=1"],
    "test": [],
    "demo": _ROUNDS,
    "compare": _ROUNDS,
}
CUTS |= {"search": [*CUTS["fit"], "--search.trials=2"], "reproduce": ["--quick", "--jobs=1"]}


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.S | re.M)
    found = {str(path.relative_to(ROOT)): pattern.findall(path.read_text(encoding="utf-8")) for path in FILES}
    return {page: snippets for page, snippets in found.items() if snippets}


PAGES, COMMANDS, CONFIGS = map(blocks, ("python", "bash", "yaml"))


@pytest.fixture
def clone(monkeypatch):
    """What the commands expect beside them: the configs, and a folder of photos."""
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    shutil.copytree(ROOT / "configs", "configs")
    for label in ("cat", "dog"):
        Path("photos", label).mkdir(parents=True)
        for number in range(24):
            Image.new("RGB", (9, 7), (number, 99 * (label == "cat"), 0)).save(f"photos/{label}/{number}.png")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", COMMANDS)
def test_commands(page, clone):
    for line in "".join(COMMANDS[page]).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        words = [str(next(Path().glob(word))) if "*" in word else word for word in words]
        if program == "nnlab":
            main([*words, *CUTS[words[0]]])
        elif program == "tensorboard":
            assert list(Path(words[1]).rglob("events.out.tfevents.*"))
        else:  # these build an environment first, as CI itself does with `make test`
            assert program == "make" and f"\n{words[0]}:" in (ROOT / "Makefile").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", CONFIGS)
def test_configs(page, clone):
    for block in CONFIGS[page]:
        Path("snippet.yaml").write_text(block, encoding="utf-8")
        if block.startswith("search:"):
            base = ["--config", "configs/digits.yaml", "--trainer.callbacks+=StepDecay"]
            main(["search", *base, "--config", "snippet.yaml", *CUTS["search"]])
        else:
            main(["fit", "--config", "snippet.yaml", *CUTS["fit"]])
        assert list(Path().rglob("*.ckpt"))


def test_the_api_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == written, "run python docs/make_api.py"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES)
def test_snippets(page):
    torch.manual_seed(0)
    train, held_out = kit.digits()
    names = {
        "model": kit.Net(lambda: kit.conv_net(10, 16)),
        "train_loader": DataLoader(Subset(train, range(640)), 64, shuffle=True),
        "val_loader": DataLoader(held_out, 256),
    }
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("path", FILES, ids=lambda x: x.name)
def test_links_lead_somewhere(path):
    prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert not [target for target in targets if not (path.parent / target).exists()]
