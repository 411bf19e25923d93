"""Following a forward pass function by function: module hooks miss functional activations and every sum."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_nnlab._methods.signal import ops, readings
from lightning_nnlab._methods.signal.layer_follower import Finish, LayerFollower, plain_tensors
from lightning_nnlab._methods.signal.readings import Reading
from lightning_nnlab._methods.signal.tensor_graph import Node, TensorGraph, UnitSource, carriers
from lightning_nnlab._torch import internals
from lightning_nnlab._torch.capture import Guard, unguarded, unobserved
from lightning_nnlab._torch.internals import in_backward, in_transform
from lightning_nnlab._torch.sharded import full_tensor

_MOST_HELD = 1 << 22  # values in subsamples that wait to be reduced
_LEAVES_TORCH = frozenset({"item", "tolist", "numpy"})


@cache
def _op(name: str) -> str:
    """`relu_` and `__radd__` as `relu` and `add`."""
    name = name.strip("_")
    return name[1:] if name in ("iadd", "radd", "imul", "rmul", "rmatmul") else name


def _raise(error: Exception) -> None:
    raise error


def _untraced(work: Callable[..., Any], *args: Any) -> Any:
    with internals.without_function_modes():  # or a second trace would follow this one's arithmetic
        return work(*args)


class SignalTrace(LayerFollower):
    """Takes readings at each weight layer, activation and residual sum that runs inside `running()`.

    Args:
        layers: All of the model's layers, by the names that the readings are to have.
        selected: The names of the layers to read in.
        guard: Runs the trace's own code, and never the model's.
        keep_fused: Stay out of torch's transformer layers wherever they would take their inference kernel.
            Being watched turns it off, and so changes their results.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        selected: Collection[str],
        guard: Guard = unguarded,
        keep_fused: bool = False,
    ) -> None:
        super().__init__(layers, selected, guard, keep_fused)
        self._graph = TensorGraph(x for layer in layers.values() for x in layer.buffers(recurse=False))
        self._depth, self._has_run = 0, False
        self._feeding = 0  # the nodes, as bits, that some weight layer's input descends from
        self._cut = 0  # those that some value without a gradient was computed from
        self._trainable: list[tuple[str, int]] = []
        self._readings: list[tuple[Reading, int | None]] = []
        self._without_units: list[tuple[str, int]] = []
        self._waiting: list[Reading] = []
        self._held = 0

    def around(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Follow the first call of `step`. An optimiser that evaluates its closure again is at other weights."""
        stack, is_first, self._has_run = ExitStack(), not self._has_run, True
        if is_first:
            self._guard(stack.enter_context, self.running())
        try:
            return step(*args, **kwargs)
        finally:
            try:  # whether or not the monitor is still on
                stack.close()
            except Exception as error:
                self._guard(_raise, error)

    def readings(self) -> list[Reading]:
        """One for each point, in the order of the forward pass."""
        self._reduce()
        kept = (x for x, hidden_if in self._readings if hidden_if is None or self._feeding >> hidden_if & 1)
        with np.errstate(all="ignore"):
            return readings.pool(map(readings.finished, kept), same_batch=True)

    def unseen(self) -> list[str]:
        """Layers that ran fused, and hidden activations whose units could not be told from positions."""
        return [*self._unseen, *dict.fromkeys(x for x, n in self._without_units if self._feeding >> n & 1)]

    def cut_off(self) -> list[str]:
        """Weight layers that ran with autograd, and whose output was then used without it, as by `detach`."""
        return list(dict.fromkeys(name for name, number in self._trainable if self._cut >> number & 1))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        follow = self._guard(self._called, func, args, kwargs)
        result = func(*args, **kwargs)
        if follow is not None:
            self._guard(self._returned, *follow, args, kwargs, result)
        return result

    def _called(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, Finish | None] | None:
        if self._stack[-1][1] is not None or in_backward() or in_transform():
            return None
        op = _op(getattr(func, "__name__", ""))
        if op != "add" and op not in ops.ACTIVATIONS:
            return op, None
        return op, _untraced(self._before, op, args, kwargs)  # these may be about to overwrite what we need

    def _returned(
        self, op: str, finish: Finish | None, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        if outputs := plain_tensors([args[0] if op == "setitem" else result]):
            if finish is None:
                _untraced(self._after, op, args, kwargs, outputs)
            else:
                _untraced(finish, outputs[0])
        elif op in _LEAVES_TORCH:
            self._cut |= _untraced(self._graph.of, args[0]).ancestors

    def _before(self, op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Finish | None:
        inputs = plain_tensors((*args, *kwargs.values()))
        if not inputs or not inputs[0].is_floating_point():
            return None
        if op == "add":
            return self._sum(inputs, kwargs.get("alpha", 1)) if len(inputs) > 1 else None
        curve = ops.curve(op, args, kwargs)
        if curve is None or (op == "sin" and self._graph.of(inputs[0]).source is None):
            return None
        return self._activation("relu" if op.startswith("clamp") else op, curve, inputs[0])

    def _after(self, op: str, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
        inputs = plain_tensors((*args, *kwargs.values()))
        is_blank = op.startswith("new_") or op.endswith("_like")
        if op in ops.FIRST_ONLY and args:
            inputs = inputs[:1]
        elif op in ops.WEIGHTED and not ops.is_product(op):
            inputs = [x for x in inputs if type(x) is not nn.Parameter] or inputs[:1]
        parents = [] if is_blank else [self._graph.of(x) for x in inputs]
        if parents and inputs[0].requires_grad and not outputs[0].requires_grad:
            self._cut |= parents[0].ancestors
        if op in ops.WEIGHTED and parents and self._weights(op, inputs, parents, outputs):
            return
        for output in outputs:
            node = self._graph.derive(op, output, parents)
            if op in ops.CHANNEL_NORMS:
                node.set_units(output, 1, UnitSource(self._stack[-1][0]))
            elif op in ops.FEATURE_NORMS and node.axis is None:
                node.set_units(output, output.ndim - 1, UnitSource(self._stack[-1][0]))
            elif op == "mul" and len(parents) == 2 and node.gate is not None:
                self._self_gated(node, parents, output)

    def _weights(self, op: str, inputs: list[Tensor], parents: list[Node], outputs: list[Tensor]) -> bool:
        weight = None
        if ops.is_product(op):
            factors = list(zip(inputs, parents, strict=True))[-2:]
            constants = [x for x, node in factors if not node.is_data and not node.weights]
            if len(constants) != 1 or len(factors) != 2:
                return False
            weight = constants[0]
        self._depth += 1
        for parent in parents:
            self._feeding |= parent.ancestors
        source = UnitSource(self._stack[-1][0])
        nodes = [self._graph.weighted(x, parents, ops.is_projection(op)) for x in outputs]
        for output, node in zip(outputs, nodes, strict=True):
            node.set_units(output, ops.unit_axis(op, output, weight) if output.ndim else None, source)
        if outputs[0].requires_grad:
            self._trainable.append((source.name, nodes[0].number))
        axis = nodes[0].axis
        if axis is not None and (
            reading := self._open("layer", ops.label(op), carriers(parents)[0], outputs[0])
        ):
            self._read(readings.read_output, reading, tensor=outputs[0], axis=axis)
            self._readings.append((reading, None))
        return True

    def _activation(self, op: str, curve: ops.Curve, x: Tensor) -> Finish:
        parent, module = self._graph.of(x), self._stack[-1][0]
        axis = 1 if parent.axis is None and x.ndim == 2 else parent.axis
        reading = self._open("activation", op, parent, x)
        if reading and axis is not None:
            reading.curve = curve
            if not curve.is_relu:
                self._read(readings.read_input, reading, tensor=x, axis=axis)

        def finish(y: Tensor) -> None:
            node = self._graph.activated(y, parent)
            if reading and axis is None:
                self._without_units.append((f"{module}:{op}", node.number))
            elif reading and axis is not None:
                self._read(readings.read_output, reading, tensor=y, axis=axis)
                # What feeds no weights may be a probability, which should saturate, or a hinge loss.
                in_model = len(self._stack) > 1 and parent.axis is not None
                counts_anyway = in_model and curve.low == -ops.INF and not parent.is_difference
                self._readings.append((reading, None if counts_anyway else node.number))
                if curve.gate_off > -ops.INF:
                    node.gate = reading, axis, len(self._readings) - 1

        return finish

    def _self_gated(self, node: Node, parents: list[Node], y: Tensor) -> None:
        """x·sigmoid(βx) and the tanh form of GELU are rectifiers, and their gate is meant to saturate."""
        if any(x.base != node.base for x in parents) or all(x.gate is not None for x in parents):
            return
        reading, axis, position = node.gate
        reading.curve, node.gate, node.base = ops.Curve(off=reading.curve.gate_off), None, node.number
        node.is_fresh = True
        self._read(readings.read_output, reading, tensor=y, axis=axis)
        self._readings[position] = reading, None

    def _sum(self, terms: list[Tensor], alpha: float) -> Finish | None:
        nodes = [self._graph.of(x) for x in terms[:2]]
        if (position := self._graph.skip_of(*nodes)) is None:
            return None
        skip, branch = nodes[position], nodes[1 - position]
        axis = skip.axis if branch.axis is None else branch.axis
        reading = None if axis is None else self._open("residual", "add", branch, terms[0])
        if reading:
            for path, index in (("skip", position), ("branch", 1 - position)):
                self._read(
                    readings.read_path, reading, path, alpha if index else 1, tensor=terms[index], axis=axis
                )

        def finish(y: Tensor) -> None:
            self._graph.summed(y, skip, branch)
            if reading:
                self._read(readings.read_output, reading, tensor=y, axis=axis)
                self._readings.append((reading, None))

        return finish

    def _open(self, kind: str, op: str, parent: Node, x: Tensor) -> Reading | None:
        """A new reading, if this point is selected. Selecting a layer selects the activation that it feeds."""
        module, source = self._stack[-1][0], parent.source or UnitSource("")
        is_fed = kind == "activation" and parent.source is not None and source.name in self._selected
        if not ((module in self._selected or is_fed) and x.numel() and x.is_floating_point()) or x.is_meta:
            return None
        use = source.uses[module, op] = source.uses.get((module, op), 0) + 1
        return Reading(kind, module, op, source.name, use, self._depth)

    def _read(self, reader: Any, reading: Reading, *args: Any, tensor: Tensor, axis: int | None) -> None:
        # Autocast and autograd do no harm to a copy of a detached tensor, and hiding from them takes time.
        with unobserved() if internals.count_dispatch_modes() else nullcontext():
            reader(reading, *args, full_tensor(tensor), axis)
        if reader is readings.read_output:
            self._waiting.append(reading)
            self._held += sum(sample.numel() for sample in reading.held.values())
            if self._held > _MOST_HELD:
                with unobserved():
                    self._reduce()

    def _reduce(self) -> None:
        for reading in self._waiting:
            readings.reduce(reading)
        self._waiting, self._held = [], 0

    def _entered(self, layer: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Finish | None:
        """One of this package's activations is read whole, and not function by function."""
        if ops.is_own_activation(layer) and not in_transform():
            for x in plain_tensors((*args, *kwargs.values()))[:1]:
                return _untraced(self._activation, "activation", ops.Curve(), x)
        return None

    def _left(self, finish: Finish, output: Tensor) -> None:
        _untraced(finish, output)
