"""Start the filters out aligned with the data, as training would leave them."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pytorch_lightning import Trainer
from torch import nn

from lightning_nnlab._lightning import dry_run, extra_hooks, optimizers, other_callbacks, ranks, sharding
from lightning_nnlab._lightning.callback import NNLabCallback, State
from lightning_nnlab._lightning.data import refetch
from lightning_nnlab._methods.alignment import initialize
from lightning_nnlab._torch.checks import check_bool, check_int
from lightning_nnlab._torch.feeding import Forward
from lightning_nnlab._torch.files import load_weights
from lightning_nnlab._torch.internals import WRAPPED
from lightning_nnlab._torch.modules import Selector, check_selector, listing, select


@dataclass
class AlignedState(State):
    layers: list[str] = field(default_factory=list)
    started: bool = False


class AlignedInit(NNLabCallback):
    """Before the first step of a fresh start, give Linear and convolutional filters the eigenvectors of their inputs.

    Maennel et al. 2020, arXiv 2006.10455. Layer after layer, w = Σᵢ f(σᵢ)·zᵢ·vᵢ, scaled to the layer's old norm.
    It does nothing on a resume or a second fit, to frozen layers, or to weights that look trained.

    Args:
        modules: Name patterns or module types. The default is every layer.
        like: A trained network, or the path of its checkpoint or state dict. Filters are then drawn with the
            covariance of that network's, and no data is used.
        transfer: f, as a function of σ ÷ its root mean square. The paper gives no formula, so both names are our
            own choices: `"whiten"` is 1/√(σ² + 1) and `"peaked"` is (σ + 0.1)/(σ² + 1).
        num_samples: How many training samples to use. Of a stream, the first batch is used.
        overwrite: Go ahead even if the weights look trained.
    """

    state: AlignedState
    tag = "aligned_init"
    dashboard: ClassVar = {"Layers initialised": ["layers"]}

    def __init__(
        self,
        modules: Selector = None,
        *,
        like: str | Path | nn.Module | None = None,
        transfer: initialize.Transfer = "whiten",
        num_samples: int = 512,
        overwrite: bool = False,
    ) -> None:
        super().__init__()
        self.modules = check_selector(modules)
        if not isinstance(like, (str, Path, nn.Module, type(None))):
            raise TypeError(f"like must be a network or the path of its weights, got {type(like).__name__}")
        initialize.transfer_function(transfer)
        self.like, self.transfer, self.overwrite = like, transfer, check_bool("overwrite", overwrite)
        self.num_samples = check_int("num_samples", num_samples, 2)

    @property
    def layers(self) -> list[str]:
        """The layers that were initialised, in order."""
        return list(self.results().layers)

    def before_training(self, trainer: Trainer) -> None:
        select(trainer.lightning_module, self.modules)
        if self.like is None and (reason := dry_run.obstacle(trainer)):
            self.cannot_work(reason)

    def start(self, trainer: Trainer) -> None:
        # Not yet: the module may still load or freeze weights, and a stream has no batch to show.
        self.step_cleanup.enter_context(extra_hooks.between_batches(trainer, partial(self._start, trainer)))

    def _start(self, trainer: Trainer, batch: Any) -> None:
        if not trainer.training:
            return
        self.step_cleanup.close()
        if not (self.state.started or trainer.global_step or trainer.current_epoch):
            try:
                self.state.layers = self._align(trainer, batch)
            except initialize.AlreadyTrained as error:
                self.warn(str(error))
            else:
                other_callbacks.restart_averages(trainer)
                other_callbacks.fill_empty_averages(trainer)
        self.state.started = True
        self.log_scalars(trainer, {"layers": len(self.state.layers)})

    def _align(self, trainer: Trainer, batch: Any) -> list[str]:
        model = trainer.lightning_module
        # Layers are visited one at a time, and `editable` would search the whole model for each.
        visit: Any = partial(sharding.editable, trainer) if sharding.is_sharded(trainer) else dict.items
        sharding.reshard(trainer)
        layers = initialize.changeable(model, self.modules, visit, optimizers.untrained(trainer))
        if not self.overwrite:
            ranks.run_on_all(trainer, partial(initialize.refuse_trained, model, layers, visit))
        if self.like is not None:
            return initialize.align_like_(layers, self._source(), self.modules is not None, visit)

        sources, batches = refetch.sources(trainer), [] if batch is None else [batch]
        if sources is not None:
            batches.clear()
            draw = partial(refetch.draw, trainer, sources, self.num_samples, deal=False)
            ranks.run_on_all(trainer, lambda: batches.extend(draw()))
        # All ranks hold the same batches of a shared dataset, so that their number makes no difference.
        counted = trainer.is_global_zero or not (sources and all(source.shared for source in sources))

        def work(forward: Forward) -> list[str]:
            transfer = initialize.transfer_function(self.transfer)
            return initialize.align_to_data_(model, layers, batches, forward, transfer, True, visit, counted)

        edited = initialize.weights_of(model, layers)
        changed = dry_run.without_autograd(trainer, sources is None, work, edited=edited)
        if self.modules is not None and (missed := [name for name in layers if name not in changed]):
            self.warn(f"{listing(missed)} did not run, and kept the usual initialisation")
        return changed

    def _source(self) -> Any:
        if isinstance(self.like, nn.Module):
            return self.like
        saved = load_weights(self.like)  # type: ignore[arg-type]
        return {
            ".".join(part for part in key.split(".") if part not in WRAPPED): x
            for key, x in saved.get("state_dict", saved).items()
        }
