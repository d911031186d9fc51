"""Labels that know which inputs were masked, since `Trainer` gives metrics no inputs by default."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch._dynamo
from torch import Tensor
from torch.nn import functional as F


def _keep_masked_positions(method: Callable[..., Tensor]) -> Any:
    def call(self: "LexemeLabels", *args: Any, **kwargs: Any) -> Tensor:
        return LexemeLabels.create(method(self, *args, **kwargs), self.is_masked)

    return call


class LexemeLabels(Tensor):
    """A lexeme batch has a label at every position, but its accuracy counts only the masked ones.

    Every operation gives what it gives for a plain tensor. Those that `Trainer` and accelerate use to copy
    and pad labels also keep `is_masked`.
    """

    is_masked: Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def create(cls, labels: Tensor, is_masked: Tensor | None) -> "LexemeLabels":
        result = cast(LexemeLabels, labels.as_subclass(cls))
        result.is_masked = is_masked
        return result

    to = _keep_masked_positions(Tensor.to)
    clone = _keep_masked_positions(Tensor.clone)
    detach = _keep_masked_positions(Tensor.detach)
    pin_memory = _keep_masked_positions(Tensor.pin_memory)
    new_zeros = _keep_masked_positions(Tensor.new_zeros)
    __add__ = _keep_masked_positions(Tensor.__add__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


# A compiled graph cannot take the subclass as an input, so `torch.compile` must convert it outside the graph.
torch._dynamo.config.nontraceable_tensor_subclasses.add(LexemeLabels)


def find_masked_positions(labels: Any) -> Tensor | None:
    """Return a boolean tensor of the shape of `labels`, or `None` if they are not a lexeme batch's."""
    if not isinstance(labels, LexemeLabels) or labels.is_masked is None:
        return None
    return F.pad(labels.is_masked, (0, labels.shape[1] - labels.is_masked.shape[1])).to(labels.device)
