"""Every Python block in the README and docs runs, in order, in one namespace for each page."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from tests import kit

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(encoding="utf-8"), re.S | re.M))
}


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


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda x: x.name
)
def test_links_lead_somewhere(path):
    prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert not [target for target in targets if not (path.parent / target).exists()]
