"""Where each loader keeps its labels, found once."""

from collections.abc import Callable

from pytorch_lightning import Trainer

from lightning_nnlab._lightning.data import batch_fields, loader_tap
from lightning_nnlab._methods.labels import class_count


class LabelPlaces:
    """`target(loader)` is what the user named. `edits`: the caller changes the labels, and cannot take back a guess."""

    def __init__(self, trainer: Trainer, target: Callable[[int], batch_fields.Field], *, edits: bool) -> None:
        self._trainer, self._target, self._edits = trainer, target, edits
        self._places: dict[int, batch_fields.Place] = {}
        self._reasons: dict[int, str] = {}

    @property
    def saw_a_batch(self) -> bool:
        return bool(self._places or self._reasons)

    @property
    def why_none(self) -> str | None:
        """If no loader so far has had labels. That one of several has none is fine."""
        return None if self._places else next(iter(self._reasons.values()), None)

    def of(self, part: loader_tap.Samples) -> batch_fields.Place | None:
        known = self._places.get(part.loader)
        if part.loader in self._reasons or (known is not None and not isinstance(known, batch_fields.Guess)):
            return known
        target, head = self._target(part.loader), class_count.head_width(self._trainer)
        try:
            place = batch_fields.find_labels(part.original, target, part.positions(), head)
            self._places[part.loader] = place
        except batch_fields.NoLabels as error:
            self._reasons[part.loader] = str(error)
            return None
        if self._edits and known is not None and place != known:
            raise ValueError(
                f"the first labels were equal to the index beside them. Pass target={batch_fields.spell(place)}"
            )
        return place
