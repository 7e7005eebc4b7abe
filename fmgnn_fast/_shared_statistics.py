"""What lets a batch norm take its statistics over the processes of a group."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from fmgnn_fast._peers import Group, Peers, check_group, meet, uncompiled, unless_alone


class Membership:
    """A layer's hold on a group, which itself can be neither copied nor pickled.

    None stands for the default group, whichever that is when the layer runs.
    """

    def __init__(self, group: Group | None) -> None:
        if group is not None:
            check_group(group)
        self._is_default = group is None or group is dist.group.WORLD
        self._group = None if self._is_default else group

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_group": None}

    def group(self) -> Group | None:
        """The group, or None if this process is alone."""
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return None
        if self._group is None and not self._is_default:
            raise RuntimeError(
                "this batch norm was pickled with a subgroup, which no file can hold: "
                "call fmgnn_fast.nn.utils.share_statistics(model, group) again"
            )
        return unless_alone(self._group or dist.group.WORLD)


class SharesStatistics(torch.nn.Module):
    """A batch norm that `share_statistics` can give a group."""

    _membership: Membership | None = None

    def forward(self, x: Any) -> Any:
        if self._membership is None or not self.training:  # evaluation waits for no other process
            return self._forward(x, None)
        return uncompiled(self._shared_forward)(x, self._membership)

    def _shared_forward(self, x: Any, membership: Membership) -> Any:
        return self._forward(x, membership.group())

    def _forward(self, x: Any, group: Group | None) -> Any:
        """The layer. It checks `x` under `sharing_errors`, and then calls `_meet`."""
        raise NotImplementedError

    def _meet(self, group: Group | None, x: Tensor, *others: Tensor, **alike: object) -> Peers:
        """The holders of the batch, of which `x` has this one's rows.

        `others` are what else the statistics depend on.
        """
        if group is None:
            return Peers(None, 0, (x.shape[0],))
        alike = {"the call": type(self).__name__, "the shape of a row": list(x.shape[1:]), **alike}
        return meet(group, (x, *others), alike)
