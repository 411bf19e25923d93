"""The `nnlab` command."""

import os
import sys
from argparse import ArgumentError
from collections.abc import Sequence
from importlib import import_module

_EXPERIMENTS = ("demo", "compare", "search")
_TRAINER_COMMANDS = ("fit", "validate", "test", "predict")
_USAGE = """\
usage: nnlab COMMAND [options]

  demo       watch a warm start fall behind and shrink-and-perturb close the gap
  compare    run that comparison on your own data: nnlab compare --config FILE
  fit        train: nnlab fit --config FILE
  validate   evaluate a checkpoint on the validation data
  test       evaluate a checkpoint on the test data
  search     try many values of a config's fields

`nnlab COMMAND --help` lists the options of a command."""


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A fault in the input ends with its message; NNLAB_TRACEBACK=1 shows the traceback."""
    command, *options = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(_USAGE)
        return
    if command not in (*_EXPERIMENTS, *_TRAINER_COMMANDS):
        sys.exit(f"nnlab: there is no command {command!r}\n\n{_USAGE}")

    from pytorch_lightning.utilities.exceptions import MisconfigurationException

    try:
        if command in _EXPERIMENTS:
            import_module(f"lightning_nnlab.experiments.{command}").main(options)
        else:
            import_module("lightning_nnlab.experiments.runner").build_cli([command, *options], run=True)
    except (ArgumentError, MisconfigurationException, OSError, TypeError, ValueError) as error:
        if os.environ.get("NNLAB_TRACEBACK"):
            raise
        sys.exit(f"nnlab {command}: {error}")


if __name__ == "__main__":
    main()
