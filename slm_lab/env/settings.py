"""The spec keys that Gymnasium and PettingZoo environments share."""

from typing import Literal, Self

from pydantic import PrivateAttr

from slm_lab.env.base import EnvSettings
from slm_lab.env.findings import Findings
from slm_lab.space.observations import ByteScaling

MaskSource = Literal["info", "observation", "method"]


class ReadingSettings(EnvSettings):
    __doc__ = EnvSettings.__doc__

    mask_sources: list[MaskSource] = ["info", "observation", "method"]
    """Where an action mask may be: `info["action_mask"]`, that entry of a Dict observation, or `action_masks()`."""
    scale_bytes: Literal["auto", "images", "all", "none"] = "auto"
    """Which uint8 Boxes nets see divided by their upper bound. `images` are those with two or more axes. `auto` is
    `images`, or `none` where the only such Boxes are small grids that show codes below 32."""

    @property
    def byte_scaling(self) -> ByteScaling:
        return "images" if self.scale_bytes == "auto" else self.scale_bytes


class SteppedSettings(ReadingSettings):
    __doc__ = EnvSettings.__doc__

    isolation: Literal["auto", "none", "process", "machine"] = "auto"
    """What one copy needs to itself: nothing, a `process`, or the `machine`, where evaluation then takes turns with
    training on the only copy. `auto` finds out by trying a few copies."""

    _findings: Findings | None = PrivateAttr(None)

    @property
    def exclusive(self) -> bool:
        return self.isolation == "machine"

    @property
    def is_isolated(self) -> bool:
        """Whether no two of its copies may share a process."""
        return self.isolation in ("process", "machine")

    @property
    def is_stock(self) -> bool:
        """Whether all its code is that of Gymnasium, ale-py, PettingZoo or the lab, and so is known to behave."""
        raise NotImplementedError

    @property
    def sets_own_copies(self) -> bool:
        """Whether it is a vector environment whose size may not be the lab's to choose."""
        return False

    @property
    def was_tried(self) -> bool:
        return self._findings is not None

    @property
    def findings(self) -> Findings:
        return self._findings or Findings()

    def with_findings(self, findings: Findings, **changes: object) -> Self:
        settings = self.replace(**changes)
        settings._findings = findings
        return settings
