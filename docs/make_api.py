"""Write docs/api.md from the package's signatures and docstrings: python docs/make_api.py"""

import inspect
import re
from importlib import import_module
from pathlib import Path

from lightning_nnlab.experiments.runner import build_cli

PACKAGES = {
    "": "Callbacks",
    ".functional": "The maths, without a Trainer",
    ".functional.rational": "The rational activation",
    ".nn": "Layers and initialisers",
    ".optim": "The learned optimiser",
    ".models": "Example modules",
    ".data": "Example data",
}
# What public calls return, although no package exports it.
OTHERS = {
    "_methods.labels.issue_table": "LabelIssues",
    "_methods.labels.noise_record": "CorruptedLabels",
    "_methods.labels.tracker": "EpochSummary",
}
_INTRODUCTION = """\
# API reference

Every public name. `help(NAME)` explains each argument, and the [README](../README.md) links to each method's page.
`python docs/make_api.py` writes this file.
"""


def _signature(item) -> str:
    signature = inspect.signature(item)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"]
    return re.sub(r"<(?:function|class) '?([\w.]+).*?>", r"\1", str(inspect.Signature(bare)))


def _summary(item) -> str:
    return " ".join((inspect.getdoc(item) or "").split("\n\n")[0].split())


def _members(kind: type, names: tuple[str, ...]) -> str:
    found = [(name, inspect.getattr_static(kind, name, None)) for name in names]
    shown = [f"`.{name}{'' if isinstance(x, property) else '()'}`" for name, x in found if x is not None]
    return f" It has {', '.join(shown)}." if shown else ""


_RESULTS = (
    *("findings", "events", "shrinks", "trigger", "corrupted", "comparisons", "arrivals"),
    *("label_issues", "dynamics", "profile", "dead_units", "gradient_norms"),
)


def page() -> str:
    blocks = [_INTRODUCTION]
    for suffix, title in PACKAGES.items():
        package, lines = import_module(f"lightning_nnlab{suffix}"), []
        for name in sorted(package.__all__, key=str.lower):
            item = getattr(package, name)
            if isinstance(item, dict):
                lines.append(f"- `{name}`: {', '.join(item)}.")
            elif inspect.isclass(item) and issubclass(item, Warning):
                lines.append(f"- `{name}`: {_summary(item)}")
            else:
                lines.append(
                    f"- `{name}{_signature(item)}`: {_summary(item)}{'' if suffix else _members(item, _RESULTS)}"
                )
        blocks.append(f"## {title}: `{package.__name__}`\n\n" + "\n".join(lines) + "\n")
    kinds = [getattr(import_module(f"lightning_nnlab.{home}"), name) for home, name in OTHERS.items()]
    lines = [f"- `{x.__name__}{_signature(x)}`: {_summary(x)}" for x in kinds]
    blocks.append("## Returned by the calls above\n\n" + "\n".join(lines) + "\n")
    lines = [f"- `{x.__module__}.{x.__name__}{_signature(x)}`: {_summary(x)}" for x in [build_cli]]
    blocks.append("## A run from a config\n\n" + "\n".join(lines) + "\n")
    return "\n".join(blocks)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
