"""Muon for the hidden matrices and AdamW for all other parameters, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hf_codenet.training.cuda_graphs import CudaGraphRunner, copy_to_device
from hf_codenet.training.parameters import split_parameters

_DEFAULT_WEIGHT_DECAY = 0.05
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
# The names of AdamW's state in checkpoints.
_STORED_STATE_KEYS = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "count"}


class MuonAdamW(torch.optim.Optimizer):
    """Muon on the attention and feed-forward matrices, and AdamW on embeddings, the decoder and vectors.

    Matrices of one shape are orthogonalized together. `torch.optim.Muon` takes them one at a time and always
    in bfloat16, which is 25 times slower than float32 on a CPU without bfloat16 instructions.

    Args:
        model: The model or its `named_parameters()`; or, as `Trainer` passes them for
            `optimizer_cls_and_kwargs`, groups of a `BertForMaskedLM`'s parameters.
        lr: AdamW's learning rate.
        muon_lr: Muon's learning rate, or `None` to update the hidden matrices with AdamW too.
        betas: AdamW's betas.
        eps: AdamW's epsilon.
        weight_decay: The decoupled weight decay of the hidden matrices. Other parameters have none.
            Default: that of `TrainingArguments` with `optimizer_cls_and_kwargs`, unless it is 0; else 0.05.
        momentum: Muon's Nesterov momentum.
        orthogonalization_dtype: The type in which Muon's Newton-Schulz iteration runs.

    Example:
        >>> trainer = Trainer(model, args, optimizers=(MuonAdamW(model), None), ...)
    """

    def __init__(
        self,
        model: nn.Module | Iterable[Any],
        lr: float = 3e-3,
        *,
        muon_lr: float | None = 0.01,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        momentum: float = 0.95,
        orthogonalization_dtype: torch.dtype = torch.float32,
    ) -> None:
        entries = list(model.named_parameters() if isinstance(model, nn.Module) else model)
        hidden_matrices, other_parameters = split_parameters(entries)
        matrices_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in hidden_matrices:
            matrices_by_shape[matrix.shape].append(matrix)
        if weight_decay is None:
            group_decays = (entry.get("weight_decay", 0) for entry in entries if isinstance(entry, dict))
            weight_decay = max(group_decays, default=0) or _DEFAULT_WEIGHT_DECAY
        matrix_options = {
            "muon": muon_lr is not None,
            "lr": lr if muon_lr is None else muon_lr,
            "weight_decay": weight_decay,
        }
        groups: list[dict[str, Any]] = [{"params": other_parameters}]
        groups += [{"params": matrices, **matrix_options} for matrices in matrices_by_shape.values()]
        super().__init__(groups, {"lr": lr, "muon": False, "weight_decay": 0.0})
        self._betas, self._eps, self._momentum = betas, eps, momentum
        self._orthogonalization_dtype = orthogonalization_dtype
        self._graph_runner: CudaGraphRunner | None = None
        self._captured_settings: list[Any] = []

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update each parameter that has a gradient, and return the result of `closure`, if any."""
        with torch.enable_grad():
            loss = closure() if closure else None
        device = next(parameter.device for group in self.param_groups for parameter in group["params"])
        # As a tensor, since a CUDA graph would freeze a Python number at its captured value.
        learning_rates = torch.tensor([group["lr"] for group in self.param_groups], dtype=torch.float32)
        inputs = {"learning_rates": copy_to_device(learning_rates, device)}
        for group_index, group in enumerate(self.param_groups):
            for index, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    inputs[f"{group_index}.{index}"] = parameter.grad
        if device.type == "cuda":
            captured_settings = [device, *(group["weight_decay"] for group in self.param_groups)]
            if self._graph_runner is None or captured_settings != self._captured_settings:
                self._graph_runner = CudaGraphRunner(self._update, device)
                self._captured_settings = captured_settings
            self._graph_runner(inputs)
        else:
            self._update(inputs)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return _rename_state_keys(super().state_dict(), _STORED_STATE_KEYS)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)  # under its stored name, the step count moves to the device too
        state_names = {stored: name for name, stored in _STORED_STATE_KEYS.items()}
        for parameter, state in self.state.items():
            self.state[parameter] = {state_names.get(key, key): value for key, value in state.items()}
        self._graph_runner = None  # its graphs refer to the replaced state tensors

    def _update(self, inputs: Mapping[str, Tensor]) -> None:
        for group_index, (group, learning_rate) in enumerate(
            zip(self.param_groups, inputs["learning_rates"])
        ):
            gradients = [inputs.get(f"{group_index}.{index}") for index in range(len(group["params"]))]
            parameters = [p for p, gradient in zip(group["params"], gradients) if gradient is not None]
            if parameters:
                update = self._update_with_muon if group["muon"] else self._update_with_adamw
                update(
                    parameters, [g for g in gradients if g is not None], learning_rate, group["weight_decay"]
                )

    def _update_with_adamw(
        self, parameters: list[Tensor], gradients: list[Tensor], learning_rate: Tensor, weight_decay: float
    ) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter] = {
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                    "step": parameter.new_zeros((), dtype=torch.float32),
                }
        states = [self.state[parameter] for parameter in parameters]
        adamw(
            parameters,
            gradients,
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            eps=self._eps,
            lr=learning_rate,
            weight_decay=weight_decay,
        )

    def _update_with_muon(
        self, matrices: list[Tensor], gradients: list[Tensor], learning_rate: Tensor, weight_decay: float
    ) -> None:
        stacked_gradients = torch.stack(gradients)
        state = self.state[matrices[0]]  # the first matrix holds the stacked momentum of its group
        if not state:
            state["momentum"] = torch.zeros_like(stacked_gradients)
        momentum = state["momentum"].lerp_(stacked_gradients, 1 - self._momentum)
        updates = orthogonalize(
            stacked_gradients.lerp_(momentum, self._momentum), self._orthogonalization_dtype
        )
        row_count, column_count = matrices[0].shape
        if weight_decay:
            torch._foreach_mul_(matrices, 1 - learning_rate * weight_decay)
        torch._foreach_sub_(
            matrices, updates.mul_(learning_rate * max(1, row_count / column_count) ** 0.5).unbind()
        )


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move every singular value of a stack of matrices close to 1, by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-9)
    x = (x.mT if is_tall else x).to(dtype).contiguous()
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype).contiguous()


def _rename_state_keys(state_dict: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    states = {
        index: {names.get(key, key): value for key, value in state.items()}
        for index, state in state_dict["state"].items()
    }
    return {**state_dict, "state": states}
