import copy
import math
import pickle

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close

from lightning_nnlab.optim import CoordinateLSTM, LearnedOptimizer
from tests import kit


def network(seed=0, **options):
    torch.manual_seed(seed)
    return CoordinateLSTM(**options)


def test_updates_are_those_of_torchs_lstm_run_over_each_coordinates_history():
    lstm = network()
    oracle = nn.LSTM(2, 20, 2)
    oracle.load_state_dict({f"{k.split('.')[1]}_l{k[0]}": v for k, v in lstm.cells.state_dict().items()})
    history = torch.randn(4, 5000) * torch.logspace(-8, 2, 5000)  # more coordinates than one chunk
    history[:, 0] = 0
    large = history.abs() >= math.exp(-10)
    features = [
        torch.where(large, history.abs().log() / 10, -1),
        torch.where(large, history.sign(), history * math.exp(10)),
    ]
    expected = 0.5 * 0.1 * lstm.output(oracle(torch.stack(features, -1))[0]).sum(0)

    weight, unused = torch.zeros(100, 50).T.requires_grad_(), torch.zeros(2, requires_grad=True)
    state = torch.get_rng_state()
    optimizer = LearnedOptimizer([weight, unused], lstm, lr=0.5)
    for gradient in history:
        weight.grad = gradient.view(50, 100)
        with torch.autocast("cpu", torch.bfloat16):
            optimizer.step()
    assert_close(weight.detach(), expected.detach().view(50, 100))
    assert not unused.any() and unused not in optimizer.state
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("precision", ["32", "bf16-true"])
def test_a_trainer_resumes_it_exactly_even_when_built_with_another_network(precision):
    def fit(lstm, *callbacks, **options):
        def optimizers(module):
            optimizer = LearnedOptimizer(module.parameters(), lstm, weight_decay=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        model = kit.Net(lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 4)), optimizers)
        trainer = kit.fit(*callbacks, model=model, max_epochs=3, precision=precision, **options)
        return kit.weights(model), trainer.optimizers[0].state_dict()["state"]

    whole = fit(network(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    assert_close(fit(network(seed=1, hidden=3), ckpt_path="saved/epoch=0.ckpt"), whole, atol=0, rtol=0)


def test_copies_carry_on_alike_and_weight_decay_joins_the_gradient():
    def step(optimizer, gradient):
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = torch.full((3,), gradient)
        assert optimizer.step(lambda: 7) == 7
        return weight.detach()

    optimizer = LearnedOptimizer([torch.ones(3, requires_grad=True)], network(p=None), weight_decay=0.5)
    plain = LearnedOptimizer([torch.ones(3, requires_grad=True)], network(p=None))
    assert torch.equal(step(optimizer, 1.0), step(plain, 1.5))
    twins = copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
    expected = step(optimizer, 2.0)
    assert all(torch.equal(step(twin, 2.0), expected) for twin in twins)


def test_bad_input_changes_nothing():
    dense, sparse = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    dense.grad, sparse.grad = torch.ones(2), torch.ones(2).to_sparse()
    optimizer = LearnedOptimizer([dense, sparse], network())
    with pytest.raises(TypeError, match="dense, real"):
        optimizer.step()
    assert dense.tolist() == [1, 1]
    with pytest.raises(ValueError, match="not saved by a LearnedOptimizer"):
        optimizer.load_state_dict(torch.optim.Adam([dense, sparse]).state_dict())
    torch.save({"state_dict": {}}, "other.ckpt")
    with pytest.raises(ValueError, match="holds no learned optimiser"):
        LearnedOptimizer([dense], "other.ckpt")
    with pytest.raises(TypeError, match="network must be"):
        LearnedOptimizer([dense], 0.001)
