"""The protocol: the version of the rules that turn settings and task files into examples and loss weights.

Equal settings give other results under another protocol, so `provenance.json` records it. It is not a
setting: a new run always follows `CURRENT_PROTOCOL`, and only a stored run can supply an earlier value.
"""

from typing import Self

from pydantic import PrivateAttr

from t2t_mtl.config.base import StrictModel

LEGACY_PROTOCOL = 1
"""The protocol of every run whose `provenance.json` names none."""
CURRENT_PROTOCOL = 2


class ProtocolSettings(StrictModel):
    """Carries the protocols with the settings. `model_copy` keeps them, and `model_dump` omits them."""

    _protocol: int = PrivateAttr(CURRENT_PROTOCOL)
    _model_protocol: int = PrivateAttr(CURRENT_PROTOCOL)

    @property
    def protocol(self) -> int:
        """The protocol under which the run was started."""
        return self._protocol

    @property
    def model_protocol(self) -> int:
        """The earliest protocol under which the weights were trained, by this run or by an ancestor."""
        return self._model_protocol

    @property
    def is_legacy_run(self) -> bool:
        return self.protocol == LEGACY_PROTOCOL

    @property
    def has_legacy_weights(self) -> bool:
        return self.model_protocol == LEGACY_PROTOCOL

    def copy_with_protocols(self, *, protocol: int, model_protocol: int) -> Self:
        settings = self.model_copy()
        settings._protocol = protocol
        settings._model_protocol = min(protocol, model_protocol)
        return settings
