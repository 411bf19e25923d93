"""An output layer that predicts rotations."""

from torch import Tensor, nn

from lightning_nnlab._torch.checks import check_choice, check_int
from lightning_nnlab._torch.elementwise import working_dtype
from lightning_nnlab.nn._rotation import REPRESENTATIONS, to_rotation


class RotationHead(nn.Linear):
    """A linear layer whose outputs become a rotation matrix (Levinson et al. 2020, arXiv 2006.14616).

    It maps (…, in_features) to (…, 3, 3), in float32 at least: half precision cannot hold a rotation.

    Args:
        in_features: The size of the last dimension.
        representation: "svd" projects nine outputs on SO(3): the paper's SVD-Train. "svd_inference" does so
            only in eval mode, and in training returns the raw matrix for the loss. "6d", "quaternion",
            "axis_angle" and "euler" are the usual alternatives.

    >>> import torch
    >>> rotations = RotationHead(16)(torch.randn(5, 16))
    >>> torch.allclose(rotations @ rotations.mT, torch.eye(3), atol=1e-5)
    True
    """

    def __init__(self, in_features: int, representation: str = "svd") -> None:
        import roma  # noqa: F401  # now, and not in the middle of a first compiled call

        check_choice("representation", representation, [*REPRESENTATIONS, "svd_inference"])
        outputs = REPRESENTATIONS[representation.removesuffix("_inference")]
        super().__init__(check_int("in_features", in_features, 1), outputs)
        self.representation = representation

    def forward(self, input: Tensor) -> Tensor:
        outputs = super().forward(input)
        if self.representation == "svd_inference" and self.training:
            return outputs.unflatten(-1, (3, 3)).to(working_dtype(outputs))
        return to_rotation(outputs, self.representation.removesuffix("_inference"))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, representation={self.representation!r}"
