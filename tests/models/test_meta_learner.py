from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_nnlab.data.episodes import EpisodeData
from lightning_nnlab.models.meta_learner import MetaLearner
from lightning_nnlab.optim import LearnedOptimizer
from tests import kit


def quadratic(**options):
    torch.manual_seed(0)
    return MetaLearner(10, 1, depth=0, loss="mse", **options)


def test_the_meta_gradient_is_that_of_the_summed_losses(monkeypatch):
    model, data = quadratic(lr=0.0), EpisodeData("quadratic", episodes=1, steps=5)
    learner, seen = model.new_learner(0), []
    monkeypatch.setattr(model, "new_learner", lambda seed: learner)
    spy = kit.hook("on_after_backward", lambda *_: seen.append([p.grad.clone() for p in model.parameters()]))
    kit.fit(spy, model=model, data=data, max_epochs=1, limit_val_batches=0)

    inputs, targets = (tensor[0] for tensor in data.splits["train"][0])
    theta = nn.utils.parameters_to_vector(learner.parameters()).detach().requires_grad_()
    memory, total = model.network.initial_memory(theta), 0
    for _ in range(5):
        loss = (inputs @ theta[:10] + theta[10] - targets[:, 0]).square().mean()
        total = total + loss
        update, memory = model.network(torch.autograd.grad(loss, theta, retain_graph=True)[0], memory)
        theta = theta + update
    assert_close(seen, [list(torch.autograd.grad(total, list(model.parameters())))])


def test_meta_training_gives_a_checkpoint_that_optimises_new_problems():
    model, data = quadratic(p=None, scale=1.0, unroll=5, lr=0.01), EpisodeData("quadratic", 30, 3, steps=16)
    untrained = kit.trainer().test(model, data, verbose=False)[0]["test/final_loss"]
    trainer = kit.fit(model=model, data=data, max_epochs=1)
    trainer.save_checkpoint("meta.ckpt")
    assert trainer.global_step == 30 * 3
    assert kit.last(trainer, "val/final_loss") < 0.5 * kit.last(trainer, "val/loss") + 0.2
    optimizer = partial(LearnedOptimizer, network="meta.ckpt")
    curves = torch.tensor([model.run_episode(episode, optimizer) for episode in data.splits["test"]]).mean(0)
    assert curves[-1] < 0.3 * min(curves[0], untrained)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_a_users_learner_is_left_as_it_was(precision):
    learner = nn.Sequential(nn.Linear(64, 4), nn.BatchNorm1d(4), nn.Linear(4, 10))
    before, model = kit.weights(learner), MetaLearner(learner=learner)
    data = EpisodeData(episodes=1, eval_episodes=1, steps=3, batch_size=8)
    trainer = kit.fit(model=model, data=data, max_epochs=1, precision=precision)
    assert 0 < kit.last(trainer, "val/loss") < 10
    assert_close(kit.weights(learner), before, atol=0, rtol=0)
    assert not torch.equal(model.new_learner(0)[0].weight, model.new_learner(1)[0].weight)


def test_an_exploded_episode_does_not_spoil_the_network():
    model = quadratic()
    before, episode = kit.weights(model), (torch.full((3, 2, 10), torch.inf), torch.zeros(3, 2, 1))
    kit.fit(model=model, data=DataLoader([episode], batch_size=None), max_epochs=1)
    assert_close(kit.weights(model), before, atol=0, rtol=0)


def test_a_learner_that_cannot_be_redrawn_is_refused():
    with pytest.raises(ValueError, match="has no reset_parameters"):
        MetaLearner(learner=nn.ParameterList([torch.ones(1)]))
