"""Finding the logits in a stranger's training step, and reading them on every step after that.

Names and shapes do not tell logits from features. The gradient does: a loss on hard labels pushes each row of
the logits towards that row's label, and no other way. The same test exposes mixup, wherever it is applied.

Outputs are read by standing in for a layer's `forward` during the step. Compiled code ignores a hook added after
it was traced, but it does notice this, and traces it once.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_nnlab._methods.labels.probabilities import two_sided
from lightning_nnlab._torch import batches, internals
from lightning_nnlab._torch.capture import Guard, eager, unobserved
from lightning_nnlab._torch.devices import upload
from lightning_nnlab._torch.patching import patched

_MOST_VIEWS = 16  # the logits may have rows besides this loader's: other views, or unlabelled samples
_TOLERATED = 0.15
_LIKELIEST = 16  # the step's last outputs, which are tested before those of a whole deep network


class Site(NamedTuple):
    """Where logits appear."""

    layer: str
    """Its name in `named_modules()`, wrappers included: outside a compiled part, reading costs no new graph."""
    path: batches.Path
    """Within the layer's output."""
    call: int
    """Which of the step's calls to the layer."""
    tail: bool
    """Whether the batch is the last rows, and not the first."""


def _rows(output: Any, count: int, tail: bool) -> Tensor | None:
    """The batch's rows of `output`, if it has the shape of logits."""
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return None
    if output.layout != torch.strided or output.is_nested:
        return None
    if output.ndim == 0:  # a batch of one, squeezed
        output = output[None]
    if not count <= len(output) <= _MOST_VIEWS * max(count, 16) or any(n != 1 for n in output.shape[2:]):
        return None
    if output.ndim > 2:
        output = output.flatten(1)
    return output if len(output) == count else output[-count:] if tail else output[:count]


class _Listener:
    """Wraps a layer's `forward`. Compiled code traces this and cannot call a guard, so an error waits in `error`."""

    calls = 0
    error: Exception | None = None

    def read(self, output: Any) -> None:
        raise NotImplementedError

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        try:
            self.read(output)
        except Exception as error:
            self.error = error
        self.calls += 1
        return output


class Reader(_Listener):
    """Keeps the output at one site."""

    def __init__(self, site: Site) -> None:
        self.site, self.path, self.call = site, tuple(site.path), site.call
        self.output: Tensor | None = None

    def attach(self, layer: nn.Module, stack: ExitStack) -> None:
        """For one step. Use the same reader for the next."""
        self.calls, self.output = 0, None
        self._patch = stack.enter_context(patched(layer, "forward", self))

    def read(self, output: Any) -> None:
        if self.calls == self.call:
            try:  # noqa: SIM105
                self.output = batches.get(output, self.path).detach()
            except (LookupError, AttributeError, TypeError):
                pass

    def logits(self, count: int) -> Tensor | None:
        """The logits of this step's `count` samples, or `None` if the step did not produce them."""
        if self.error is not None:
            raise self.error
        return _rows(self.output, count, self.site.tail)


class LogitGradient(NamedTuple):
    """What the loss did to each row of a tensor. All are on its device."""

    pulled: Tensor
    """The row got a gradient."""
    off_label: Tensor
    """It was pushed towards something other than its label alone."""
    masked: Tensor
    """It did not fit its label, and the loss left it alone."""

    def is_of_logits(self) -> bool | None:
        """Whether the rows are being trained towards their labels. `None` if they got no usable gradient."""
        pulled = int(self.pulled.count_nonzero())
        return int(self.off_label.count_nonzero()) <= _TOLERATED * pulled if pulled else None


def _logit_gradient(logits: Tensor, gradient: Tensor, labels: Tensor) -> LogitGradient:
    logits, gradient = two_sided(logits).float(), gradient.float()
    if gradient.shape != logits.shape:
        gradient = torch.stack([-gradient.flatten(), gradient.flatten()], 1)
    labels = upload(labels, logits.device)
    valid = (labels >= 0) & (labels < logits.shape[1])
    column = (labels * valid)[:, None]
    own, other = gradient.gather(1, column)[:, 0], gradient.scatter(1, column, torch.inf).amin(1)
    size = gradient.abs().amax(1)
    pulled = (size > 0) & size.isfinite()
    # Label smoothing pushes a row that fits too well back, and a little towards every class. Neither is mixing.
    fits = valid & (logits.softmax(1).gather(1, column)[:, 0] >= 0.5)
    straight = valid & (own < 0) & (other > 0.25 * own)
    return LogitGradient(pulled, pulled & ~fits & ~straight, valid & ~fits & (size == 0))


class _Candidate:
    def __init__(self, site: Site, rows: Tensor) -> None:
        self.site, self.rows = site, rows
        self.gradient: Tensor | None = None

    def note(self, gradient: Tensor | None) -> None:
        if gradient is not None and (rows := _rows(gradient, len(self.rows), self.site.tail)) is not None:
            with unobserved():
                self.gradient = rows.detach().clone()


class _Scout(_Listener):
    def __init__(self, probe: "Probe", name: str) -> None:
        self.probe, self.name = probe, name

    def read(self, output: Any) -> None:
        with internals.without_function_modes():  # SignalMonitor need not follow this
            for path, value in batches.fields(output):
                self.probe.consider(self.name, path, self.calls, value)


class Probe:
    """Watches one uncompiled step: every layer's outputs, or those at `site`, and the gradients that reach them."""

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        labels: Tensor,
        stack: ExitStack,
        guard: Guard,
        site: Site | None = None,
    ) -> None:
        self._labels, self._stack, self.guard, self.site = labels, stack, guard, site
        self._candidates: list[_Candidate] = []
        self._latest: tuple[Tensor, list[_Candidate]] | None = None
        stack.enter_context(eager())
        self._scouts = [_Scout(self, name) for name in (layers if site is None else [site.layer])]
        for scout in self._scouts:
            stack.enter_context(patched(layers[scout.name], "forward", scout))

    def consider(self, name: str, path: batches.Path, call: int, value: Any) -> None:
        count = len(self._labels)
        if _rows(value, count, False) is None or value.grad_fn is None:
            return
        if self.site is not None and (path, call) != (tuple(self.site.path), self.site.call):
            return
        if self._latest is not None and self._latest[0] is value:  # handed on by an enclosing layer
            for candidate in self._latest[1] if name else ():
                candidate.site = Site(name, path, call, candidate.site.tail)
            return
        has_more_rows = value.ndim and len(value) > count
        ends = [self.site.tail] if self.site else [True, False] if has_more_rows else [False]
        with unobserved():
            new = [_Candidate(Site(name, path, call, end), _rows(value, count, end).clone()) for end in ends]  # type: ignore[union-attr]
        for candidate in new:
            self._stack.enter_context(value.register_hook(partial(self.guard, candidate.note)))
        self._candidates += new
        self._latest = value, new

    def check(self) -> LogitGradient | None:
        """What the loss did at the site, without waiting for the device."""
        self._raise_errors()
        found = [x for x in self._candidates if x.gradient is not None]
        return _logit_gradient(found[0].rows, found[0].gradient, self._labels) if found else None  # type: ignore[arg-type]

    def search(self, taken: Collection[Site] = ()) -> tuple[Site, Tensor, LogitGradient] | bool:
        """The site, this step's logits and their pull. Failing that, whether the step trained something else.

        `taken` holds the sites of other loaders, whose batches may happen to have the same labels.
        """
        self._raise_errors()
        late = {x.site.layer for x in self._candidates[-_LIKELIEST:]}
        likely = [x for x in self._candidates if x.site.layer in late]
        found = self._search_among(likely, taken)
        if isinstance(found, bool) and len(likely) < len(self._candidates):
            return self._search_among(self._candidates, taken)
        return found

    def ends_in_softmax(self) -> bool:
        """Whether the last output goes into a softmax loss, whose gradient sums to 0 in each row."""
        gradients = [x.gradient.float() for x in self._candidates if x.gradient is not None]
        if not gradients or gradients[-1].ndim != 2 or not gradients[-1].any():
            return False
        return bool((gradients[-1].sum(1).abs() <= 0.02 * gradients[-1].abs().sum(1)).all())

    def _raise_errors(self) -> None:
        for scout in self._scouts:
            if scout.error is not None:
                raise scout.error

    def _search_among(
        self, candidates: list[_Candidate], taken: Collection[Site]
    ) -> tuple[Site, Tensor, LogitGradient] | bool:
        tried = [x for x in candidates if x.gradient is not None and x.rows.isfinite().all()]
        pulls = {x: _logit_gradient(x.rows, x.gradient, self._labels) for x in tried}  # type: ignore[arg-type]
        verdicts = [pull.is_of_logits() for pull in pulls.values()]
        passed = [x for x, verdict in zip(tried, verdicts, strict=True) if verdict and x.site not in taken]
        passed = [x for at, x in enumerate(passed) if not any(_squashes(x.rows, y.rows) for y in passed[:at])]
        if not passed:
            return False in verdicts
        # The last has any temperature applied, and follows any auxiliary head. Later calls of it may not recur.
        last = passed[-1].site
        first = next(x for x in passed if x.site._replace(call=last.call) == last)
        return first.site, first.rows, pulls[first]


def _squashes(later: Tensor, earlier: Tensor) -> bool:
    """Whether `later` is `earlier` turned into probabilities."""
    if later.numel() != earlier.numel():
        return False
    later, earlier = later.float().reshape(len(later), -1), earlier.float().reshape(len(later), -1)
    return any(torch.allclose(later, x, atol=1e-2) for x in (earlier.softmax(1), earlier.sigmoid()))
