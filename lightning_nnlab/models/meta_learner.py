"""Meta-trains the learned optimiser."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_nnlab._lightning.namespaces import LightningModule
from lightning_nnlab._torch.checks import check_choice, check_int, check_number
from lightning_nnlab._torch.internals import initialiser
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab.nn import MLP
from lightning_nnlab.optim import CoordinateLSTM, LearnedOptimizer
from lightning_nnlab.optim.learned import CHECKPOINT_KEY

_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"cross_entropy": F.cross_entropy, "mse": F.mse_loss}


class MetaLearner(LightningModule):
    """Trains a `CoordinateLSTM` to train another network (Andrychowicz et al. 2016, arXiv 1606.04474).

    A batch is an episode, (inputs, targets) with the steps along dimension 0. Each starts the learner
    afresh. The meta-loss is the sum of its losses, differentiated through `unroll` steps at a time with the
    learner's gradients held constant. It logs the learner's mean `loss` over an episode and its `final_loss`;
    validation and test use a real `LearnedOptimizer`, which loads any of this module's checkpoints.

    Args:
        in_features: The inputs of the learner, an `nn.MLP`.
        out_features: Its outputs.
        width: Its hidden units.
        depth: Its hidden layers.
        activation: Its activation, by name.
        learner: Your own network in place of that MLP. Its layers must have `reset_parameters()`.
        loss: "cross_entropy" or "mse".
        hidden: Units in each of the two LSTM layers.
        scale: The factor on the LSTM's output.
        p: The gradient preprocessing's range, or `None` for raw gradients.
        unroll: Steps between meta-updates.
        lr: The learning rate of Adam, which trains the LSTM.

    >>> MetaLearner().network.hidden
    20
    """

    def __init__(
        self,
        in_features: int = 64,
        out_features: int = 10,
        width: int = 20,
        depth: int = 1,
        activation: str = "sigmoid",
        learner: nn.Module | None = None,
        loss: str = "cross_entropy",
        hidden: int = 20,
        scale: float = 0.1,
        p: float | None = 10.0,
        unroll: int = 20,
        lr: float = 3e-3,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="learner")
        self.automatic_optimization = False
        self.loss = _LOSSES[check_choice("loss", loss, _LOSSES)]
        self.unroll = check_int("unroll", unroll, 1)
        self.lr = check_number("lr", lr, 0)
        self.network = CoordinateLSTM(hidden, scale=scale, p=p)
        learner = MLP(in_features, out_features, width, depth, activation) if learner is None else learner
        for name, layer in learner.named_modules():
            if any(p.requires_grad for p in layer.parameters(recurse=False)) and initialiser(layer) is None:
                raise ValueError(
                    f"each episode needs fresh weights, but {name or 'learner'} has no reset_parameters()"
                )
        if not any(p.requires_grad for p in learner.parameters()):
            raise ValueError("learner has no trainable parameter")
        self._template = (learner,)  # in a tuple it is no submodule, so DDP and checkpoints leave it out

    def new_learner(self, seed: int) -> nn.Module:
        """A copy of the learner with its trainable layers drawn afresh from `seed`."""
        learner = deepcopy(self._template[0]).cpu().train()
        with borrowed_rng(seed):
            for layer in reversed(list(learner.modules())):  # a parent has the last word on its children
                if (reset := initialiser(layer)) and any(p.requires_grad for p in layer.parameters()):
                    reset()
        return learner.to(self.device, self.network.output.weight.dtype)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        # Ranks usually share a seed, and should not share their learners.
        learner = self.new_learner(int(torch.randint(2**31, ())) + self.global_rank)
        shapes = {name: p.shape for name, p in learner.named_parameters() if p.requires_grad}
        theta = torch.cat([learner.get_parameter(name).detach().flatten() for name in shapes])

        def evaluate(theta: Tensor, step: int) -> tuple[Tensor, Tensor]:
            point = theta.detach().requires_grad_()
            parts = point.split([shape.numel() for shape in shapes.values()])
            weights = {name: x.view(shape) for (name, shape), x in zip(shapes.items(), parts, strict=True)}
            loss = self._loss(torch.func.functional_call(learner, weights, batch[0][step]), batch[1][step])
            return loss.detach(), torch.autograd.grad(loss, point)[0]

        steps, memory = len(batch[0]), self.network.initial_memory(theta)
        loss, gradient = evaluate(theta, 0)
        losses, terms = [loss], []
        for step in range(1, steps):
            update, memory = self.network(gradient, memory)
            theta = theta + update
            loss, gradient = evaluate(theta, step)
            losses.append(loss)
            # ⟨g, θ⟩ has the same derivative as the loss, so the learner's graph need not be kept.
            terms.append((gradient * theta).sum())
            if len(terms) == self.unroll or step == steps - 1:
                self._meta_update(torch.stack(terms).sum())
                theta, memory, terms = theta.detach(), memory.detach(), []
        self._log("train", losses)

    def _meta_update(self, objective: Tensor) -> None:
        optimizer: Any = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(objective)
        optimizer.step()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Unrolled gradients explode now and then. Adam passes over a parameter that has none.
        if not nn.utils.clip_grad_norm_(self.network.parameters(), 1.0).isfinite():
            optimizer.zero_grad()

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._evaluate(batch, batch_idx, "val")

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._evaluate(batch, batch_idx, "test")

    def _evaluate(self, batch: Sequence[Tensor], batch_idx: int, stage: str) -> None:
        losses = self.run_episode(
            batch,
            lambda weights: LearnedOptimizer(weights, self.network),
            batch_idx * self.trainer.world_size + self.global_rank,
        )
        self._log(stage, losses)

    def run_episode(
        self, episode: Sequence[Tensor], make_optimizer: Callable[[Any], torch.optim.Optimizer], seed: int = 0
    ) -> list[Tensor]:
        """The loss before each step, when any optimiser trains `new_learner(seed)` on an episode."""
        losses = []
        with torch.inference_mode(False), torch.enable_grad():
            learner = self.new_learner(seed)
            optimizer = make_optimizer(learner.parameters())
            for inputs, targets in zip(episode[0].clone(), episode[1].clone(), strict=True):
                torch.clear_autocast_cache()  # its copies of the weights would hide the updates
                optimizer.zero_grad()
                loss = self._loss(learner(inputs), targets)
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
        return losses

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.loss is F.mse_loss and outputs.shape != targets.shape:
            raise ValueError(
                f"the learner gives shape {tuple(outputs.shape)}, the targets {tuple(targets.shape)}"
            )
        return self.loss(outputs, targets)

    def _log(self, stage: str, losses: list[Tensor]) -> None:
        values = {f"{stage}/loss": torch.stack(losses).mean(), f"{stage}/final_loss": losses[-1]}
        self.log_dict(values, stage == "val", on_step=False, on_epoch=True, batch_size=1, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), self.lr)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = self.network.pack()
