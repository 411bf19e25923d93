"""How many labels are wrong, from where a classifier disputes them.

Each sample has a weight, by which a rare class can count as much as a common one. The weights' mean is 1.
"""

import math

import numpy as np
from torch import Tensor

MOST_DOUBT = 0.18
"""A classifier that expects more errors of itself cannot tell wrong labels from them."""
_FEW_MISTAKES = 0.01


def most_suspect(score: Tensor, weights: Tensor, rate: float) -> Tensor:
    """The top of the ranking, as far down as the share `rate` of the weights, and never below a score of 0."""
    is_disputed = score > 0
    values, shares = score[is_disputed].numpy(), weights[is_disputed].numpy()
    order = values.argsort()[::-1]
    count = np.searchsorted(shares[order].cumsum(dtype=np.float64) - shares[order] / 2, rate * len(score))
    return score >= (float(values[order[count - 1]]) if count else math.inf)


def estimate(disputed: Tensor, sureness: Tensor, weights: Tensor) -> float:
    """A classifier's own mistakes lie where it is unsure, and wrong labels lie everywhere.

    So the estimate is the share of labels that it disputes once the least sure samples are left out. That still
    counts some mistakes, and on clean labels nothing else, so the very surest samples have to bear it out.
    It is NaN if the classifier is too weak to tell.
    """
    doubt = float(sureness.neg().sigmoid_().mul_(weights).mean())  # the error rate that it expects of itself
    if doubt > MOST_DOUBT:
        return math.nan
    order = sureness.numpy().argsort()  # torch's sort needs three times the memory
    is_disputed, in_order = disputed.numpy()[order], weights.numpy()[order]
    del order
    totals = in_order.cumsum(dtype=np.float64)

    def surest(left_out: float) -> slice:
        return slice(
            min(int(np.searchsorted(totals, left_out * len(totals), "right")), len(totals) - 1), None
        )

    def disputes(among: slice) -> tuple[float, float]:
        """Their share, and its standard error."""
        hits, total = in_order[among][is_disputed[among]], in_order[among].sum()
        return float(hits.sum() / total), float(np.linalg.norm(hits) / total)

    sure = surest(0.75 * math.sqrt(doubt))
    most, _ = disputes(sure)

    def borne_out(errors: float) -> float:
        share, error = disputes(surest(min(0.8, 3.5 * math.sqrt(errors))))
        # Less sampling noise, and less the mistakes that a weak classifier makes even here.
        certain = share - 1.5 * error - 1.5 * errors**2
        # Training on a wrong label makes the network less sure, so the surest hold under half their share of them.
        return max(0.0, min(most, 2.25 * certain))

    # The disputes that noise does not explain are its real error rate, which an overconfident one understates.
    # If most of the noise goes away once that is allowed for, it was those errors. They are counted without
    # weights, or two samples of a rare class would decide.
    mistakes = float(is_disputed.mean() - is_disputed[sure].mean())
    rate = borne_out(doubt)
    strict = borne_out(mistakes) if mistakes > max(doubt, _FEW_MISTAKES) else rate
    return strict if strict < rate / 2 else rate
