"""CUDA graphs. A step of a small model is hundreds of kernels, each shorter than its launch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory, so that the host does not wait for the GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    static_output: Any


class CudaGraphRunner:
    """Captures the kernels that `function` launches, once for each set of input shapes, and replays them.

    Tensors that `function` accesses outside its inputs must not be reallocated. The next call overwrites
    the returned tensor.
    """

    def __init__(self, function: Callable[[Mapping[str, Tensor]], Any], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._graphs_by_shape: dict[tuple[Any, ...], _CapturedGraph] = {}

    def __call__(self, inputs: Mapping[str, Tensor]) -> Any:
        with torch.cuda.device(self._device):  # a graph captures only the current device's kernels
            return self._replay_or_capture(inputs)

    def _replay_or_capture(self, inputs: Mapping[str, Tensor]) -> Any:
        shapes = tuple((name, tensor.shape) for name, tensor in inputs.items())
        if captured := self._graphs_by_shape.get(shapes):
            torch._foreach_copy_(captured.static_inputs, list(inputs.values()))
            captured.graph.replay()
            return captured.static_output

        static_inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(static_inputs)  # capturing runs no kernel, and cannot initialize state
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                static_output = self._function(static_inputs)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs_by_shape[shapes] = _CapturedGraph(graph, list(static_inputs.values()), static_output)
        return output


class CudaGraphStep:
    """Replays a forward and backward pass, whose gradients accumulate at fixed addresses."""

    def __init__(
        self, function: Callable[[Mapping[str, Tensor]], Tensor], parameters: Iterable[Tensor]
    ) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._runner = CudaGraphRunner(function, self._parameters[0].device)
        # Earlier micro-batches of this step can have left gradients.
        self._gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        self._attach_gradients()

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if self._parameters[0].grad is None:  # as `zero_grad` leaves it after an update
            torch._foreach_zero_(self._gradients)
            self._attach_gradients()
        return self._runner(inputs)

    def _attach_gradients(self) -> None:
        for parameter, gradient in zip(self._parameters, self._gradients):
            parameter.grad = gradient
