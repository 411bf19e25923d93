"""The callbacks under DDP, in two processes."""

import os
import subprocess
import sys
import warnings

from benchmarks.speed.fits import GROUPS, table
from benchmarks.speed.networks import WORKLOADS


def rows():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run([*launch, "-m", __name__], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return [line for line in done.stdout.splitlines() if line.startswith("|")]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for key, rounds in (("tiny", 3), ("reference", 1)):
        title = f"{WORKLOADS[key].title}, 2 processes"
        for row in table(WORKLOADS[key], GROUPS, rounds, title, devices=2, strategy="ddp"):
            if os.environ["RANK"] == "0":
                print(row, flush=True)
