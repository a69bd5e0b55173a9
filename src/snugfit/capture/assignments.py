"""`tensor.data = value`, which changes a tensor without running any op."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugfit.capture.origins import user_line
from snugfit.capture.recorder import Recorder
from snugfit.errors import CaptureError
from snugfit.graph.nodes import aten


class DataAssignments(TorchFunctionMode):
    """From then on the tensor stands for the value. Autograd's history of it stays, as in eager."""

    def __init__(self, recorder: Recorder, allowed: bool) -> None:
        super().__init__()
        self._recorder, self._allowed = recorder, allowed
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}

    def write_backs(self) -> list[tuple[Tensor, Tensor]]:
        """The memory of each weight, buffer or input that was assigned to, with its new value."""
        return list(self._originals.values())

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function != Tensor.data.__set__:  # type: ignore[attr-defined]
            return function(*args, **(kwargs or {}))
        recorder, (tensor, value) = self._recorder, args
        is_real = recorder.faked(tensor) is not tensor
        if not self._allowed or is_real or (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            raise CaptureError(
                f"{user_line()}: this assignment to .data cannot be reproduced. Only compile can, for an activation, "
                "parameter or buffer, and a value of the same shape and dtype"
            )
        if recorder.node_of(tensor).op == "placeholder":
            self._originals[id(tensor)] = (tensor.detach(), tensor)
        # The copy has the layout that the graph knows the tensor by.
        recorder.rebind(tensor, aten.copy.default(tensor.detach(), value.detach()))
        return None
