"""One adapter for each kind of label."""

from lightning_nnlab._methods.labels.tasks.base import Task
from lightning_nnlab._methods.labels.tasks.classes import Classes
from lightning_nnlab._methods.labels.tasks.pixels import Pixels
from lightning_nnlab._methods.labels.tasks.regression import Regression
from lightning_nnlab._methods.labels.tasks.tags import Tags
from lightning_nnlab._methods.labels.tasks.tokens import Tokens

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classes, Tokens, Pixels, Tags, Regression)}
"""In the order in which they are tried."""
