"""How many clean labels `MemorizationMonitor` flags when a slow learner is confidently wrong early on.

python -m benchmarks.clean_labels
"""

import contextlib
import io
import logging
import tempfile
import warnings

import torch
from torch.utils.data import DataLoader

from lightning_nnlab import MemorizationMonitor
from tests import kit
from tests.test_recommended import adam, transformer

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    for seed in range(10, 22):  # the threshold was set on seeds below 10
        torch.manual_seed(seed)
        monitor, data = MemorizationMonitor(), DataLoader(kit.digits()[0], 128, shuffle=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            options = {"max_epochs": 12, "logger": False, "default_root_dir": folder}
            kit.fit(monitor, model=kit.Net(transformer, adam, seed), data=data, **options)
        print(f"seed {seed}: {int(monitor.label_issues().flagged.sum())} of {len(data.dataset)} flagged")
