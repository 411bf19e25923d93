"""Bad input that any part of the package may meet."""

import inspect

import pytest
import torch
from torch import nn

import lightning_nnlab as lab
from lightning_nnlab.cli import main
from tests import kit

ROTATION = torch.eye(3)
REQUIRED = {
    "aligned_init_": lambda: (nn.Linear(2, 2), [torch.randn(4, 2)]),
    "recalibrate_batch_norm": lambda: (nn.BatchNorm1d(2), [torch.randn(4, 2)]),
    "geodesic_angle": lambda: (ROTATION, ROTATION),
    "measure_gain": lambda: (nn.ReLU(),),
    "parameter_groups": lambda: (nn.Linear(2, 2), 0.1),
    "siren_uniform_": lambda: (torch.empty(2, 2),),
    "LabelNoise": lambda: (0.1,),
    "TorchvisionData": lambda: ("cifar10",),
    "ImageClassifier": lambda: ("logistic", 2, (1, 4, 4)),
}


def boolean_arguments():
    for package in (lab, lab.functional, lab.nn, lab.optim, lab.data, lab.models):
        for name in package.__all__:
            thing = getattr(package, name)
            if callable(thing) and not (isinstance(thing, type) and issubclass(thing, (tuple, Warning))):
                for key, parameter in inspect.signature(thing).parameters.items():
                    if "bool" in str(parameter.annotation):
                        yield pytest.param(thing, key, id=f"{name}-{key}")


@pytest.mark.parametrize(("thing", "key"), list(boolean_arguments()))
def test_a_boolean_argument_refuses_text(thing, key):
    with pytest.raises(TypeError, match=f"{key}.* must be True or False, got 'false'"):
        thing(*REQUIRED.get(thing.__name__, tuple)(), **{key: "false"})


@pytest.fixture(params=[0, 1, 100, -100])
def cut_off(request, tmp_path):
    torch.save({"state_dict": nn.Linear(64, 64).state_dict()}, path := tmp_path / "monday.ckpt")
    path.write_bytes(path.read_bytes()[: request.param])
    return path


@pytest.mark.parametrize("command", ["fit", "test"])
def test_the_command_names_a_checkpoint_that_is_cut_off(command, cut_off):
    with pytest.raises(SystemExit, match=r"monday\.ckpt is cut off"):
        main([command, "--model=ImageClassifier", "--data=DigitsData", f"--ckpt_path={cut_off}"])


def test_so_does_all_else_that_reads_one(cut_off):
    for read in (
        lambda: kit.fit(lab.AlignedInit(like=cut_off)),
        lambda: lab.optim.LearnedOptimizer([nn.Parameter(torch.ones(1))], cut_off),
        lambda: lab.models.ImageClassifier("squeezenet1_1", 2, (3, 32, 32), pretrained=str(cut_off)),
    ):
        with pytest.raises(ValueError, match=r"monday\.ckpt is cut off"):
            read()
