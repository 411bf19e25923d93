"""Where each tensor of a forward pass came from: its unit axis, and whether two tensors form a residual sum."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_nnlab._torch import internals

_LONGEST_SKIP = 12  # operations between the fork and the sum, such as pool, convolve, normalise, cast, scale
_RESHAPES = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"})
_POINTWISE = frozenset({"mul", "add", "div", "pow", "square", "neg", "to", "float", "type_as", "contiguous"})


@dataclass
class UnitSource:
    """One call of the weight or normalisation layer that a tensor's units belong to."""

    name: str
    uses: dict[Any, int] = field(default_factory=dict)
    """Counts the readings taken from this call, which tells an LSTM's gates apart."""


class Fork(NamedTuple):
    """A tensor from which a later one follows as a skip path would."""

    number: int
    weights: int
    projected: bool


@dataclass(slots=True)
class Node:
    """What is known of one tensor. It holds no tensor, so that tracing keeps nothing alive."""

    number: int
    shape: Sequence[int]
    is_data: bool
    """False for parameters, buffers, constants and whatever is computed from those alone."""
    ancestors: int
    """A set of `number`s, as bits. It includes this node."""
    base: int
    """The tensor of which this one is a pointwise function."""
    weights: int = 0
    """The weight layers on the longest path to here."""
    stages: int = 0
    """The same, counting activations too."""
    forks: tuple[Fork, ...] = ()
    axis: int | None = None
    stride: int = 0
    source: UnitSource | None = None
    is_fresh: bool = False
    """Whether it comes straight from a weight layer or an activation."""
    is_difference: bool = False
    """Whether something was subtracted since the last weight layer, as in the margin of a hinge loss."""
    gate: Any = None
    """The reading of a sigmoid or tanh of `base` that this is a function of."""

    def set_units(self, tensor: Tensor, axis: int | None, source: UnitSource | None) -> None:
        self.axis, self.source = axis, source
        self.stride = 0 if axis is None else tensor.stride(axis)


class TensorGraph:
    def __init__(self, buffers: Iterable[Tensor | None]) -> None:
        self._buffers = {id(buffer) for buffer in buffers}
        self._nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self._count = 0
        self._side_inputs: dict[int, bool] = {}

    def of(self, tensor: Tensor) -> Node:
        """The tensor's node. One not seen before is an input."""
        # An autograd.Function hands its inputs on as views.
        for candidate in (tensor, internals.view_base(tensor)):
            entry = self._nodes.get(id(candidate))
            if entry and candidate is not None and entry[0]() is candidate and entry[1].shape == tensor.shape:
                return entry[1]
        is_data = not isinstance(tensor, nn.Parameter) and id(tensor) not in self._buffers
        return self.add(tensor, (), is_data)

    def add(self, tensor: Tensor, parents: Sequence[Node], is_data: bool = False) -> Node:
        """Give `tensor` a new node that descends from `parents`, and inherits nothing else."""
        self._count = number = self._count + 1
        node = Node(number, tensor.shape, is_data, 1 << number, number)
        for parent in parents:
            node.is_data |= parent.is_data
            node.ancestors |= parent.ancestors
            node.weights, node.stages = max(node.weights, parent.weights), max(node.stages, parent.stages)
        node.forks = (Fork(number, node.weights, False),)
        self._nodes[id(tensor)] = weakref.ref(tensor), node
        return node

    def derive(self, op: str, tensor: Tensor, parents: Sequence[Node]) -> Node:
        """The node of the result of an operation without weights."""
        node = self.add(tensor, parents)
        if not parents:
            return node
        main = carriers(parents)
        node.is_difference = op in ("sub", "rsub", "neg") or any(x.is_difference for x in main)
        if op in _POINTWISE and all(parent.base == main[0].base for parent in main):
            node.base, node.gate = main[0].base, next((x.gate for x in main if x.gate is not None), None)
        # A mask or a gate that is broadcast leaves the other operand the one that flows on.
        flowing = [x for x in main if x.shape == node.shape] or main
        if len(flowing) == 1:
            node.is_fresh = flowing[0].is_fresh
            if len(flowing[0].shape) <= tensor.ndim:  # one time step of a sequence is no skip path
                node.forks += flowing[0].forks[:_LONGEST_SKIP]
        if with_units := [x for x in flowing if x.axis is not None] or [
            x for x in main if x.axis is not None
        ]:
            parent = with_units[0]
            node.set_units(tensor, _moved_axis(op, parent, tensor), parent.source)
        return node

    def weighted(self, tensor: Tensor, parents: Sequence[Node], projects: bool) -> Node:
        """The node of a weight layer's output."""
        node = self.add(tensor, parents)
        node.weights, node.stages, node.is_fresh = node.weights + 1, node.stages + 1, True
        node.forks = (Fork(node.number, node.weights, False),)
        if projects and len(main := carriers(parents)) == 1:
            node.forks += tuple(Fork(x.number, x.weights, True) for x in main[0].forks if not x.projected)
        return node

    def activated(self, tensor: Tensor, parent: Node) -> Node:
        """The node of an activation's output."""
        node = self.add(tensor, [parent])
        node.stages, node.base, node.is_fresh = node.stages + 1, parent.base, True
        node.set_units(tensor, parent.axis, parent.source)
        return node

    def summed(self, tensor: Tensor, skip: Node, branch: Node) -> Node:
        """The node of a residual sum. A second branch can join it, as in a parallel transformer block."""
        node = self.add(tensor, [skip, branch])
        node.forks += skip.forks[:_LONGEST_SKIP]
        units = skip if branch.axis is None else branch
        node.set_units(tensor, units.axis, units.source)
        return node

    def skip_of(self, first: Node, second: Node) -> int | None:
        """Which of two tensors about to be added is the skip path, 0 or 1. `None` if the sum is not residual.

        The skip path is a tensor, or a projection of one, from which the branch was computed through weights.
        """
        if first.shape != second.shape or first.is_data != second.is_data:
            return None
        shallow, deep = sorted((first, second), key=lambda x: x.stages)
        for skip, branch in ((shallow, deep), (deep, shallow)):
            if any(self._forks_into(fork, skip, branch) for fork in skip.forks):
                return int(skip is second)
        # Once added, a mask or a positional code is an ancestor of all that follows, and may be added again.
        is_certain = shallow.stages < deep.stages
        for node in (shallow,) if is_certain else (shallow, deep):
            if node.weights <= 1:
                self._side_inputs.update({x.number: is_certain for x in node.forks if not x.projected})
        return None

    def _forks_into(self, fork: Fork, skip: Node, branch: Node) -> bool:
        if fork.number in self._side_inputs and (self._side_inputs[fork.number] or not branch.is_fresh):
            return False
        if branch.weights <= fork.weights or (fork.projected and branch.stages <= skip.stages):
            return False
        return bool(branch.ancestors >> fork.number & 1)


def carriers(parents: Sequence[Node]) -> list[Node]:
    """The operands that carry the signal, as opposed to scales and biases."""
    return [x for x in parents if x.is_data] or sorted(parents, key=lambda x: -x.weights)[:1]


def _moved_axis(op: str, parent: Node, tensor: Tensor) -> int | None:
    """Where the parent's units are in `tensor`. `None` if they were merged, split or summed away."""
    axis, shape = parent.axis or 0, tensor.shape
    alike = [dim for dim, size in enumerate(shape) if size == parent.shape[axis]]
    if op in _RESHAPES:
        inner = math.prod(parent.shape[axis + 1 :])
        return next((dim for dim in alike if math.prod(shape[dim + 1 :]) == inner), None)
    if (
        internals.view_base(tensor) is not None
    ):  # transposed, sliced or chunked: the units keep their distance in memory
        found = [dim for dim, stride in enumerate(tensor.stride()) if stride == parent.stride]
        if found := [dim for dim in found if shape[dim] > 1] or [dim for dim in found if dim in alike]:
            return found[0]
        if shape != parent.shape and op != "expand":
            return None
    if len(shape) == len(parent.shape):
        return axis
    from_the_end = axis + len(shape) - len(parent.shape)
    return next((dim for dim in (from_the_end, axis) if dim in alike), None)
