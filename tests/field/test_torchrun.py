"""Two nodes on loopback that share no folder."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.conformance import promises
from tests.conformance.ranks_worker import free_port

ROOT = Path(__file__).parents[2]


def test_two_nodes():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes, folders = [], [Path("first").absolute(), Path("second").absolute()]
    for rank, folder in enumerate(folders):
        (folder / "tmp").mkdir(parents=True)
        variables = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(folder / "tmp")}
        command = [*launch, f"--node-rank={rank}", "-m", "tests.field.node"]
        nodes.append(
            subprocess.Popen(
                command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, text=True
            )
        )
    try:
        printed = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]

    first, second = (torch.load(folder / "results.pt") for folder in folders)
    promises.assert_identical(first["watched"][0], first["bare"][0])
    for run in ("watched", "changed"):
        promises.assert_identical(first[run][0], second[run][0])
        assert first[run][1] == second[run][1]
    assert {"warm_start/grad_ratio", "memorization/separation", "signal/variance"} <= set(first["watched"][1])
    assert "recalibrate_batch_norm/shift" in first["changed"][1]
    assert first["events"] == second["events"] == [6] and first["findings"] == second["findings"] == []
    assert "No findings" in printed[0] and not printed[1]
    assert [len(list(folder.rglob("label_issues.csv"))) for folder in folders] == [1, 0]
