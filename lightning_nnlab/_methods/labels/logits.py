"""Finding the logits in a stranger's step, and reading them on every step after that.

Names and shapes do not tell logits from features. The gradient does: a loss on hard labels pushes each row of
the logits towards that row's label, and no other way. The same test exposes mixup, wherever it is applied. A step
without gradients is of a trained model, whose logits are the output that agrees best with the labels.

Outputs are read by standing in for a layer's `forward` during the step. Compiled code ignores a hook added after
it was traced, but it does notice this, and traces it once.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from lightning_nnlab._methods.labels.tasks.base import LogitGradient, Task
from lightning_nnlab._torch import batches, internals
from lightning_nnlab._torch.capture import Guard, eager, unobserved
from lightning_nnlab._torch.patching import patched

_CLEARLY = 0.25
_LIKELIEST = 16  # the step's last outputs, which are tested before those of a whole deep network


class Site(NamedTuple):
    """Where logits appear."""

    layer: str
    """Its name in `named_modules()`, wrappers included: outside a compiled part, reading costs no new graph."""
    path: batches.Path
    """Within the layer's output."""
    call: int
    """Which of the step's calls to the layer."""
    variant: bool
    """Which of the task's two ways of reading an output."""
    task: str = "classes"


def _is_plain(output: Any) -> TypeGuard[Tensor]:
    is_float = isinstance(output, Tensor) and output.is_floating_point()
    return is_float and output.layout == torch.strided and not output.is_nested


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

    def outputs(self, labels: Task) -> Tensor | None:
        """Those that go with this step's labels, or `None` if the step did not produce them."""
        if self.error is not None:
            raise self.error
        output, self.output = self.output, None
        return labels.outputs(output, self.site.variant) if _is_plain(output) else None


class Candidate:
    """An output that may be the logits."""

    def __init__(self, site: Site, labels: Task, output: Tensor, rows: Tensor) -> None:
        self.site, self.labels, self.rows = site, labels, rows.clone()
        self.output: Tensor | None = output
        """Only the step's last ones are kept whole."""
        self.gradient: Tensor | None = None

    @property
    def outputs(self) -> Tensor | None:
        if self.labels.is_probed_whole:
            return self.rows
        return None if self.output is None else self.labels.outputs(self.output, self.site.variant)

    def note(self, gradient: Tensor | None) -> None:
        with unobserved():
            if _is_plain(gradient) and (rows := self.labels.probed(gradient, self.site.variant)) is not None:
                self.gradient = rows.detach().clone()

    def pull(self) -> LogitGradient:
        return self.labels.gradient(self.rows, self.gradient)  # type: ignore[arg-type]


class _Scout(_Listener):
    def __init__(self, probe: "Probe", name: str) -> None:
        self.probe, self.name = probe, name

    def read(self, output: Any) -> None:
        with internals.without_function_modes():  # SignalMonitor need not follow this
            for path, value in batches.fields(output):
                self.probe.consider(self.name, path, self.calls, value)


class Probe:
    """Watches one uncompiled step: every layer's outputs, or those at `site`, and any gradients that reach them.

    `readings` are the batch's labels, as each task that they could be of.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        readings: Sequence[Task],
        stack: ExitStack,
        guard: Guard,
        site: Site | None = None,
        *,
        gradients: bool = True,
    ) -> None:
        self._readings, self._stack, self.guard, self.site = readings, stack, guard, site
        self._gradients = gradients
        self._candidates: list[Candidate] = []
        self._latest: tuple[Tensor, list[Candidate]] | None = None
        stack.enter_context(eager())
        self._scouts = [_Scout(self, name) for name in (layers if site is None else [site.layer])]
        for scout in self._scouts:
            stack.enter_context(patched(layers[scout.name], "forward", scout))

    def consider(self, name: str, path: batches.Path, call: int, value: Any) -> None:
        if not _is_plain(value) or (self._gradients and value.grad_fn is None):
            return
        if self.site is not None and (path, call) != (tuple(self.site.path), self.site.call):
            return
        if self._latest is not None and self._latest[0] is value:  # handed on by an enclosing layer
            for candidate in self._latest[1] if name else ():
                candidate.site = candidate.site._replace(layer=name, path=path, call=call)
            return
        new = []
        with unobserved():
            for labels in self._readings:
                for variant in [self.site.variant] if self.site else labels.variants(value):
                    if (rows := labels.probed(output := value.detach(), variant)) is not None:
                        new.append(
                            Candidate(Site(name, path, call, variant, labels.name), labels, output, rows)
                        )
        for candidate in new:
            if self._gradients:
                self._stack.enter_context(value.register_hook(partial(self.guard, candidate.note)))
            self._candidates.append(candidate)
            for old in self._candidates[-_LIKELIEST - 1 : -_LIKELIEST]:
                old.output = None
        self._latest = (value, new) if new else self._latest

    def check(self) -> Candidate | None:
        """The output at the site, if it got a gradient."""
        self._raise_errors()
        return next((x for x in self._candidates if x.gradient is not None), None)

    def search(self, taken: Collection[Site] = ()) -> Candidate | bool:
        """The logits. Failing that, whether the step trained something else.

        `taken` holds the sites of other loaders, whose batches may happen to have the same labels.
        """
        self._raise_errors()
        late = {x.site.layer for x in self._candidates[-_LIKELIEST:]}
        likely = [x for x in self._candidates if x.site.layer in late]
        is_refuted = not self._candidates and self._readings[0].name != "classes"  # no output has the shape
        for among in (likely, self._candidates) if len(likely) < len(self._candidates) else (likely,):
            for labels in self._readings:
                if not isinstance(found := _search([x for x in among if x.labels is labels], taken), bool):
                    return found
                is_refuted |= found
        return is_refuted

    def likeliest(self) -> Candidate | None:
        """Without gradients: the step's last output, unless an earlier one agrees with the labels clearly better."""
        self._raise_errors()
        late = [x for x in self._candidates[-_LIKELIEST:] if x.rows.isfinite().all()]
        for labels in self._readings:
            rated = [
                (labels.agreement(x.rows), x) for x in _unsquashed([x for x in late if x.labels is labels])
            ]
            least = max(0.0, max((rating for rating, _ in rated), default=0.0) - _CLEARLY)
            if good := [x for rating, x in rated if rating >= least]:
                return good[-1]
        return None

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


def _search(candidates: list[Candidate], taken: Collection[Site]) -> Candidate | bool:
    tried = [x for x in candidates if x.gradient is not None and x.rows.isfinite().all()]
    verdicts = [x.pull().is_of_logits() for x in tried]
    passed = _unsquashed([x for x, ok in zip(tried, verdicts, strict=True) if ok and x.site not in taken])
    if not passed:
        return False in verdicts
    # The last has any temperature applied, and follows any auxiliary head. Later calls of it may not recur.
    last = passed[-1].site
    return next(x for x in passed if x.site._replace(call=last.call) == last)


def _unsquashed(candidates: list[Candidate]) -> list[Candidate]:
    return [
        x
        for at, x in enumerate(candidates)
        if not (x.labels.has_logits and any(_squashes(x.rows, y.rows) for y in candidates[:at]))
    ]


def _squashes(later: Tensor, earlier: Tensor) -> bool:
    """Whether `later` is `earlier` turned into probabilities."""
    if later.numel() != earlier.numel():
        return False
    later, earlier = later.float().reshape(len(later), -1), earlier.float().reshape(len(later), -1)
    return any(torch.allclose(later, x, atol=1e-2) for x in (earlier.softmax(1), earlier.sigmoid()))
