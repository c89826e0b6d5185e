"""The base model that consecutive jobs share."""

from ovdu.models.loading import locate
from ovdu.models.model import Model
from ovdu.runs.run import base_and_start
from ovdu.settings import RunSettings


class Bases:
    """Holds one model at a time."""

    def __init__(self, device: str | None) -> None:
        self.device = device
        self._held: dict[tuple[str, str | None], tuple[Model, Model]] = {}

    def load(self, settings: RunSettings) -> Model:
        return self.base_and_start(settings)[1]

    def base_and_start(self, settings: RunSettings) -> tuple[Model, Model]:
        key = locate(settings.model), settings.revision
        if key not in self._held:
            self.drop()
            self._held[key] = base_and_start(*key, self.device)
        return self._held[key]

    def drop(self) -> None:
        self._held.clear()
