"""The `nnlab` command."""

import os
import re
import sys
import sysconfig
import traceback
from argparse import ArgumentError
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

_EXPERIMENTS = ("demo", "compare", "search", "reproduce")
_TRAINER_COMMANDS = ("fit", "validate", "test", "predict")
_USAGE = """\
usage: nnlab COMMAND [options]

  demo       watch a warm start fall behind and shrink-and-perturb close the gap
  compare    run that comparison on your own data: nnlab compare --config FILE
  fit        train: nnlab fit --config FILE
  validate   evaluate a checkpoint on the validation data
  test       evaluate a checkpoint on the test data
  search     try many values of a config's fields
  reproduce  test the papers' claims: nnlab reproduce lists the experiments

`nnlab COMMAND --help` lists the options of a command."""


# jsonargparse reports on every type that a field could have had, and then repeats the whole section.
_REWRITES = (
    (r"(?m)^ *(Does not validate against|Subtypes:|Errors:|Given value type:).*", ""),
    (r"- Expected a <class 'NoneType'>", ""),
    (r"(?m)^ *(- Not a valid subclass of \w+$|Subclass types expect|- a class path|- a dict with).*", ""),
    (r"(?m)^ *Given value: \[?(\{|Namespace|NestedArg).*", ""),
    (r"Given value:", "Got value:"),
    (r"Parser key \"(.*?)\":", r"\1:"),
    (r"Problem with given class_path '(?:\w+\.)*(\w+)':", r"\1:"),
    (r"Expected a (?:<class '(.*?)'>|typing\.Literal(\[.*\]))\.?", r"Expected \1\2."),
    (r"Expected a dot import path string: ", "There is no class named "),
    (
        r"\w+:\s+Option 'class_path' is not accepted",
        "Arguments belong under init_args, not beside class_path",
    ),
    (r"Unexpected config: \s*$", "The config is empty"),
    (r'in "<unicode string>", ', "at "),
    (r"(?m)^ *- ", ""),
    (r"\s*\n\s*", " "),
    (r"Expected a path but .*?(There is no class named \S+).*", r"\1"),
)


def _brief(error: Exception) -> str:
    """An error's message on one line. Text that matches no rewrite passes through."""
    message = str(error)
    if isinstance(error, UnicodeDecodeError):
        return f"A file is not UTF-8 text, as a config must be: {message}"
    if isinstance(error, ArgumentError) or "Union subtypes" in message:
        for pattern, replacement in _REWRITES:
            message = re.sub(pattern, replacement, message)
    return message.strip()


def _is_in_users_code(error: Exception) -> bool:
    """Whether it passed through a file that is not Python's, an installed package's or ours."""
    ours = (sysconfig.get_path("stdlib"), str(Path(__file__).parent), "<")
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return any(not (x.startswith(ours) or "site-packages" in x or "dist-packages" in x) for x in files)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A fault in the input ends with its message, and one in the user's code with its traceback."""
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
        if os.environ.get("NNLAB_TRACEBACK") or _is_in_users_code(error):
            raise
        sys.exit(f"nnlab {command}: {_brief(error)}")


if __name__ == "__main__":
    main()
