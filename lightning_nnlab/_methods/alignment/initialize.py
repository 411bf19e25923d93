"""Initialising filters from a covariance (Maennel et al. 2020, arXiv 2006.10455)."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_nnlab._methods.alignment.filters import TRANSFERS, reshaped
from lightning_nnlab._methods.alignment.patches import Filtering, filter_width, filters, input_patches
from lightning_nnlab._methods.alignment.spectrum import Spectrum, covariance_spectrum
from lightning_nnlab._torch import feeding
from lightning_nnlab._torch.batch_norm import has_statistics, unfrozen, write_statistics
from lightning_nnlab._torch.checks import check_bool, check_choice
from lightning_nnlab._torch.feeding import Forward
from lightning_nnlab._torch.modules import Layers, Selector, Visit, leaf_layers, listing, named_layers, select
from lightning_nnlab._torch.moments import moments, pooled
from lightning_nnlab._torch.passes import CACHE_MB, Passes, hold, in_evaluation
from lightning_nnlab._torch.random_state import keyed_generator
from lightning_nnlab._torch.ranks import run_on_all_ranks
from lightning_nnlab._torch.sharded import full_tensor, is_sharded, laid_out_like
from lightning_nnlab._torch.trained import looks_trained

Transfer = Literal["peaked", "whiten"] | Callable[[Tensor], Tensor]

_EXACT_WIDTH = 1024  # beyond it, few patches keep the eigenproblem small
_PATCHES_PER_SAMPLE, _MAX_PATCHES = {True: 16, False: 2}, {True: 8192, False: 1024}


class AlreadyTrained(ValueError):
    """The weights hold something that initialising them would destroy."""


def aligned_init_(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    like: nn.Module | Mapping[str, Tensor] | None = None,
    modules: Selector = None,
    transfer: Transfer = "whiten",
    forward: Forward | None = None,
    overwrite: bool = False,
    sync: bool = True,
) -> list[str]:
    """Give Linear and convolutional filters the eigenvectors of a covariance, and return the layers changed.

    From `batches`: w = Σᵢ f(σᵢ)·zᵢ·vᵢ, with σᵢ² and vᵢ the eigenpairs of the layer's input patches once the
    layers before it are set. From `like`: w ~ N(0, Σw), with Σw the second moment of that network's filters.
    The z are the layer's present random weights, and each layer keeps its norm. Biases, buffers, and frozen, tied
    or parametrised weights are left alone. After an error the model is unchanged.

    Args:
        model: A newly built network.
        batches: A few hundred samples, as any iterable of batches.
        like: In place of `batches`, a trained network or its state dict, with the same layer names. Its layers
            may have other numbers of filters.
        modules: Name patterns or module types. The default is every layer.
        transfer: f, as a function of σ ÷ its root mean square. The paper gives no formula, so both names are our
            own choices: `"whiten"` is 1/√(σ² + 1) and `"peaked"` is (σ + 0.1)/(σ² + 1).
        forward: Runs the model on one batch, as for `recalibrate_batch_norm`.
        overwrite: Go ahead even if the weights look trained.
        sync: Pool over all ranks, which must all make this call.

    >>> _ = torch.manual_seed(0)
    >>> layer, x = nn.Linear(2, 1000), torch.randn(1000, 2) * torch.tensor([3.0, 1.0])
    >>> _ = aligned_init_(layer, [x], transfer=lambda sigma: sigma)
    >>> round((layer.weight[:, 0].std() / layer.weight[:, 1].std()).item())
    3
    """
    model = feeding.unwrapped(model)
    if (batches is None) == (like is None):
        raise ValueError("pass either batches or like")
    function = transfer_function(transfer)
    layers = changeable(model, modules)
    check_bool("sync", sync)
    if not check_bool("overwrite", overwrite):
        refuse_trained(model, layers)
    if like is not None:
        return align_like_(layers, like, modules is not None)
    feeding.check_batches(batches)
    forward = forward or feeding.default_forward(model)
    return align_to_data_(model, layers, hold(batches, sync), forward, function, sync)  # type: ignore[arg-type]


def transfer_function(transfer: Transfer) -> Callable[[Tensor], Tensor]:
    return transfer if callable(transfer) else TRANSFERS[check_choice("transfer", transfer, TRANSFERS)]


def changeable(
    model: nn.Module, modules: Selector, visit: Visit = dict.items, spare: Collection[Tensor] = ()
) -> Layers:
    """The selected layers whose weight is their own and is trained. `visit` yields layers while they are whole."""
    chosen = {name: layer for name, layer in select(model, modules).items() if isinstance(layer, Filtering)}
    owners = Counter(id(p) for x in named_layers(model).values() for p in x.parameters(recurse=False))
    spared, layers = set(map(id, spare)), {}
    for name, layer in visit(chosen):
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        is_own = owners[id(weight)] < 2 and id(weight) not in spared
        if weight is not None and weight.requires_grad and is_own:
            if nn.parameter.is_lazy(weight):
                raise ValueError(f"{name} is lazy and has no weights yet. Run the model on one batch first")
            layers[name] = layer
    if not layers:
        where = "the model has" if modules is None else f"modules={modules!r} selects"
        raise ValueError(f"{where} no Linear or Conv1d/2d/3d layer whose weight is trained, and is its own")
    return {name: layers[name] for name in chosen if name in layers}


def weights_of(model: nn.Module, layers: Layers) -> list[Tensor]:
    """The tensors that initialising `layers` changes. Under FSDP that may be any flat parameter."""
    return list(model.parameters()) if is_sharded(model) else [layer.weight for layer in layers.values()]


def refuse_trained(model: nn.Module, layers: Layers, visit: Visit = dict.items) -> None:
    """Training makes filters alike, and soon moves the bias of a normalisation layer that follows them."""
    following = {
        name: layer
        for (before, _), (name, layer) in pairwise(leaf_layers(model))
        if before in layers and "Norm" in type(layer).__name__ and getattr(layer, "bias", None) is not None
    }
    trained = [
        name
        for name, x in visit(layers | following)
        if (looks_trained(full_tensor(x.weight)) if name in layers else full_tensor(x.bias).diff().any())
    ]
    if trained:
        raise AlreadyTrained(
            f"the weights of {listing(trained)} look trained, so none is changed. Name the new layers with "
            "modules=, or pass overwrite=True"
        )


class _Editor:
    """Changes weights, and can take it all back."""

    def __init__(self, layers: Layers, visit: Visit) -> None:
        self.layers, self.visit = layers, visit
        self.before: dict[str, Tensor] = {}

    def reshape(
        self, name: str, spectrum: Spectrum, transfer: Callable[[Tensor], Tensor], shuffle: bool = False
    ) -> None:
        for _, layer in self.visit({name: self.layers[name]}):
            self.before[name] = old = full_tensor(layer.weight).to("cpu", copy=True)
            draws = filters(layer, old)
            if shuffle:
                order = torch.randperm(draws[0].numel(), generator=keyed_generator("aligned init", name))
                draws = draws.flatten(1)[:, order].view(draws.shape)
            _assign(layer.weight, reshaped(draws, spectrum, transfer).reshape(old.shape))

    def undo(self) -> None:
        for name, layer in self.visit({name: self.layers[name] for name in self.before}):
            _assign(layer.weight, self.before[name])
        self.before.clear()

    def __enter__(self) -> "_Editor":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.undo()


@torch.no_grad()
def _assign(weight: Any, value: Tensor) -> None:
    weight.copy_(laid_out_like(weight, value.to(weight.dtype).to(weight.device)))


def align_like_(
    layers: Layers, like: nn.Module | Mapping[str, Tensor], required: bool, visit: Visit = dict.items
) -> list[str]:
    """Unless each layer is `required`, those that `like` lacks, such as a new head, are left alone."""
    if isinstance(like, nn.Module):
        found = named_layers(feeding.unwrapped(like)).items()
        like = {f"{name}.weight".lstrip("."): x.weight for name, x in found if isinstance(x, Filtering)}
    with _Editor(layers, visit) as editor:
        for name, layer in layers.items():
            theirs, groups = like.get(f"{name}.weight".lstrip(".")), getattr(layer, "groups", 1)
            linear = isinstance(layer, nn.Linear)
            shape = (layer.in_features,) if linear else (layer.in_channels // groups, *layer.kernel_size)
            if theirs is None or theirs.shape[1:] != shape or len(theirs) % groups:
                if required:
                    raise ValueError(f"like has no weight for {name} with filters of shape {shape}")
                continue
            rows = filters(layer, full_tensor(theirs).cpu())
            if not rows.isfinite().all():
                raise ValueError(f"like's weights for {name} are not finite")
            if rows.shape[1] == 1:  # a depthwise layer's one filter for each group has no covariance
                rows = rows.transpose(0, 1)
            # With their mirror images the filters have mean 0, so the covariance is the second moment.
            spectrum = covariance_spectrum(torch.cat([rows, -rows], 1))
            # If `like` was built with the same seed, unshuffled draws would give back its very filters.
            editor.reshape(name, spectrum, lambda sigma: sigma, shuffle=True)
    if not editor.before:
        raise ValueError(
            f"like has none of the layers {listing(list(layers))} with filters of the same shape. "
            f"It has {listing(list(like))}"
        )
    return list(editor.before)


def align_to_data_(
    model: nn.Module,
    layers: Layers,
    batches: list[Any],
    forward: Forward,
    transfer: Callable[[Tensor], Tensor],
    sync: bool,
    visit: Visit = dict.items,
    counted: bool = True,
) -> list[str]:
    """Set the layers in the order in which they run. A rank that is not `counted` only keeps the others company.

    BatchNorm layers are given the statistics of all the batches on the way, so batching makes no difference.
    """
    norms = dict(unfrozen(model, {name: x for name, x in named_layers(model).items() if has_statistics(x)}))
    leads = not (sync and dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
    seen: dict[str, list[Any]] = defaultdict(list)
    generators: dict[str, torch.Generator] = {}
    settled: set[str] = set()

    def see(name: str, x: Tensor) -> None:
        x = full_tensor(x)
        if counted and name not in settled:
            generator = generators.setdefault(name, keyed_generator("aligned", name))
            seen[name].append(moments(x).cpu() if name in norms else _patches(layers[name], x, generator))

    def collect() -> dict[str, list[Any]]:
        return {name: seen.pop(name) for name in list(seen)}

    def work() -> None:
        for record in (seen, generators, settled):
            record.clear()
        with closing(passes.sweep(see, collect)) as rounds:
            for parts in rounds:
                for name in dict.fromkeys(name for part in parts for name in part):
                    found: list[Any] = [x for part in parts for x in part.get(name, ())]
                    settled.add(name)
                    if name in norms:
                        write_statistics(norms[name], pooled(found))
                    else:
                        # One rank's result serves all, since eigensolvers differ from machine to machine.
                        solve = partial(_spectrum, name, found) if leads else lambda: None
                        spectrum: Any = run_on_all_ranks(solve, sync)[0]
                        editor.reshape(name, spectrum, transfer)
                if settled >= layers.keys():
                    break

    with _Editor(layers, visit) as editor, in_evaluation(model, weights_of(model, layers)):
        passes = Passes(model, layers | norms, batches, forward, CACHE_MB * 2**20, sync)
        passes.solve(work, editor.undo)
    if not editor.before:
        raise ValueError(f"no batch reached {listing(list(layers))}. Is batches empty?")
    return list(editor.before)


def _patches(layer: Any, x: Tensor, generator: torch.Generator) -> Tensor:
    """A few from each sample, drawn sample by sample so that they do not depend on the size of the batch."""
    linear = isinstance(layer, nn.Linear)
    if x.ndim <= (2 if linear else len(layer.kernel_size) + 1):
        return input_patches(layer, x).cpu()
    limit = _PATCHES_PER_SAMPLE[filter_width(layer) <= _EXACT_WIDTH]
    return torch.cat([input_patches(layer, sample, limit, generator) for sample in x.split(1)], 1).cpu()


def _spectrum(name: str, parts: list[Tensor]) -> Spectrum:
    rows = torch.cat(parts, 1)
    if not rows.isfinite().all():
        raise ValueError(f"the inputs of {name or 'the model'} are not finite")
    order = torch.randperm(rows.shape[1], generator=keyed_generator("aligned rows", name))
    return covariance_spectrum(rows[:, order[: _MAX_PATCHES[rows.shape[2] <= _EXACT_WIDTH]]])
