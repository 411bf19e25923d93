"""What every layer promises: derivatives, tracing, transforms, devices and awkward inputs."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from lightning_nnlab import nn as layers
from lightning_nnlab._methods.retraining.shrink import shrink_and_perturb_

REPRESENTATIONS = ("svd", "svd_inference", "6d", "quaternion", "axis_angle", "euler")
LAYERS = {
    "snake": lambda: layers.Snake(),
    "snake_channels": lambda: layers.Snake(4, [0.0, 1e-7, -0.7, 2.0]),
    "sine": lambda: layers.Sine(3.0),
    "swish": lambda: layers.Swish(4, 1.5),
    "rational": lambda: layers.Rational(),
    "rational_odd": lambda: layers.Rational((2, 3), "elu"),
    "prebias": lambda: layers.PreBias(4, batches=1),
    "skipinit": lambda: layers.SkipInit(nn.Linear(4, 4), 0.3),
    "rescale": lambda: layers.RescaleBlock(nn.Linear(4, 4), 2, 3),
    "mlp": lambda: layers.MLP(4, 2, 3, 1, "selu"),
    "network": lambda: layers.ResidualNetwork(4, 2, 1, 2, "rescale", activation="tanh", branch_layers=1),
    **{name: lambda name=name: layers.RotationHead(4, name) for name in REPRESENTATIONS},
}


@pytest.fixture(params=LAYERS)
def build(request):
    torch.manual_seed(0)
    return LAYERS[request.param]


@pytest.fixture
def layer(build):
    """In training mode, and past the batches from which a PreBias takes its mean."""
    layer = build()
    with torch.no_grad():
        for _ in range(8):
            layer(torch.randn(5, 4))
    return layer


def value_and_gradients(function, layer, x):
    x = x.detach().requires_grad_()
    y = function(x)
    weights = torch.linspace(-1, 2, y.numel()).view(y.shape)
    return y, torch.autograd.grad((y * weights).sum(), [x, *layer.parameters()])


def test_first_and_second_derivatives(layer):
    layer.double()
    names = [name for name, _ in layer.named_parameters()]

    def call(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    inputs = (torch.randn(2, 4, dtype=torch.float64, requires_grad=True), *layer.parameters())
    batched = getattr(layer, "representation", None) != "svd"  # RoMa lacks this older form of vmap
    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=batched, fast_mode=True)
    assert gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(layer, dtype):
    x = torch.randn(6, 4).to(dtype)
    with torch.autocast("cpu", dtype):
        y, gradients = value_and_gradients(layer, layer, x)
    assert_close(y.float(), layer(x.float()), atol=0.05, rtol=0.02)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_half_precision_weights(layer):
    x = torch.randn(6, 4).bfloat16()
    y, gradients = value_and_gradients(layer.bfloat16(), layer, x)
    assert y.dtype == (torch.float32 if isinstance(layer, layers.RotationHead) else torch.bfloat16)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_compiles_into_one_graph(layer):
    torch.compiler.reset()
    x = torch.randn(6, 4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(
        value_and_gradients(compiled, layer, x), value_and_gradients(layer, layer, x), atol=1e-4, rtol=1e-4
    )


def test_exports_with_any_batch_size(layer):
    fixed = "svd" in getattr(layer, "representation", "") and torch.__version__ < "2.14"  # fails inside RoMa
    shapes = None if fixed else ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(layer.eval(), (torch.randn(6, 4),), dynamic_shapes=shapes).module()
    x = torch.randn(6 if fixed else 9, 4)
    assert_close(exported(x), layer(x))


def test_vmap_and_per_sample_gradients(layer):
    x = torch.randn(3, 2, 4)
    assert_close(torch.func.vmap(layer)(x), torch.stack([layer(part) for part in x]))
    slopes = torch.func.vmap(torch.func.grad(lambda part: layer(part).sin().sum()))(x)
    (expected,) = torch.autograd.grad(layer(x.requires_grad_().flatten(0, 1)).sin().sum(), x)
    assert_close(slopes, expected, atol=1e-4, rtol=1e-4)


def test_builds_on_the_meta_device_and_then_materialises(build):
    with torch.device("meta"):
        layer = build()
        y = layer(torch.empty(6, 4))
    assert y.is_meta
    layer.to_empty(device="cpu")
    for tensor in layer.state_dict().values():
        tensor.fill_(99)
    layer.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert not any((tensor == 99).any() for tensor in layer.state_dict().values())
    assert layer(torch.randn(6, 4)).shape == y.shape


def test_empty_input(layer):
    y, gradients = value_and_gradients(layer, layer, torch.empty(0, 4))
    assert y.shape == (0, *layer(torch.randn(1, 4)).shape[1:])
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("make", [lambda: torch.randn(4, 12).T[::2], lambda: torch.randn(4).expand(6, 4)])
def test_non_contiguous_input(layer, make):
    x = make()
    assert_close(value_and_gradients(layer, layer, x), value_and_gradients(layer, layer, x.contiguous()))


def test_inference_mode_copies_and_checkpoints(layer, build):
    x, file, fresh = torch.randn(6, 4), io.BytesIO(), build()
    torch.save(layer.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    with torch.inference_mode():
        for twin in (fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert torch.equal(twin(x), layer(x))


@pytest.mark.parametrize("name", ["snake_channels", "swish", "rational", "prebias", "skipinit", "rescale"])
@pytest.mark.parametrize("noise", ["init", "gaussian"])
def test_shrinking_moves_shapes_towards_their_start_without_noise(name, noise):
    layer = LAYERS[name]()
    starts = {key: getattr(layer, key).detach().clone() for key in layer.shape_parameters}
    with torch.no_grad():
        for key in starts:
            getattr(layer, key).add_(1.0)
    shrink_and_perturb_(layer, 0.25, 0.5, noise=noise)
    for key, start in starts.items():
        assert_close(getattr(layer, key).detach(), start + 0.25)


def test_ten_rounds_of_shrinking_leave_frequency_and_shape_alone():
    model = nn.Sequential(
        nn.Linear(1, 1), layers.Snake(a=20.0), layers.Rational(), layers.Snake(learnable=False)
    )
    x = torch.linspace(-2, 2, 50)
    before = model[1:](x)
    for seed in range(10):
        shrink_and_perturb_(model, 0.3, 0.1, seed=seed)
    assert_close(model[1:](x), before, atol=1e-4, rtol=1e-4)


def test_importing_loads_nothing_heavy():
    heavy = {"pytorch_lightning", "lightning", "torchmetrics", "roma", "torch._dynamo"}
    code = f"import sys, lightning_nnlab.nn, lightning_nnlab.optim; print(sorted({heavy} & set(sys.modules)))"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "[]\n"


@pytest.mark.gpu
def test_the_gpu_agrees_with_the_cpu(layer):
    x, twin = torch.randn(6, 4), copy.deepcopy(layer).cuda()
    on_gpu = value_and_gradients(lambda x: twin(x.cuda()).cpu(), twin, x)
    assert_close(on_gpu, value_and_gradients(layer, layer, x), check_device=False, atol=1e-4, rtol=1e-3)
