"""Decide whether a model computes exactly what `modeling.forward` does, and notice when that can change."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from transformers import BertForMaskedLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bert import modeling_bert

from hf_codenet.training.overrides import find_overridden_methods, find_patched_methods, is_library_function

_HOOK_NAMES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in _HOOK_NAMES]
# These hooks only record hidden states and attention weights, for a call that asks for them.
_OUTPUT_CAPTURE_MODULE = "transformers.utils.output_capturing"
# The fast pass reads these from the module, or from the shape of its weight.
_FREE_ATTRIBUTES = {"training", "p", "eps", "padding_idx", "num_embeddings", "out_features"}


class ModelSnapshot:
    """`is_stock` takes milliseconds to compute. `is_current` is fast enough to call on every step."""

    def __init__(self, model: nn.Module) -> None:
        self.is_stock = _is_stock_model(model)
        self._model = model
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        self._classes = list({type(module) for module in self._modules})
        self._namespaces = [*_GLOBAL_HOOKS, vars(model.config), *map(vars, self._modules)]
        self._namespace_copies = [_copy_namespace(namespace) for namespace in self._namespaces]
        self._state = self._read_state()

    def is_current(self, model: nn.Module) -> bool:
        """Return whether `model` has the same modules, attributes, hooks and parameter storage as before."""
        try:
            has_same_attributes = self._namespaces == self._namespace_copies
        except (RuntimeError, ValueError):  # identical objects are not compared, so a tensor was replaced
            return False
        return has_same_attributes and model is self._model and self._read_state() == self._state

    def _read_state(self) -> list[Any]:
        return [
            list(map(type, self._modules)),
            [cls.forward for cls in self._classes],
            [(p.requires_grad, p.data_ptr(), _has_gradient_hooks(p)) for p in self._parameters],
        ]


def _copy_namespace(namespace: Mapping[Any, Any]) -> dict[Any, Any]:
    """Hooks, submodules and parameters are in dictionaries that change in place, so copy those too."""
    return {name: dict(value) if isinstance(value, dict) else value for name, value in namespace.items()}


def _is_stock_model(model: Any) -> bool:
    """Compare `model` with a new one of the same configuration."""
    if type(model) is not BertForMaskedLM or any(_GLOBAL_HOOKS) or not _has_stock_attention(model.config):
        return False
    if any(p.dtype != torch.float32 or _has_gradient_hooks(p) for p in model.parameters()):
        return False
    with torch.device("meta"):
        reference = BertForMaskedLM(copy.deepcopy(model.config))
    modules, references = (dict(root.named_modules(remove_duplicate=False)) for root in (model, reference))
    return (
        modules.keys() == references.keys()
        and all(_is_stock_module(modules[name], references[name]) for name in modules)
        and not any(map(_has_patched_forward, {type(module) for module in modules.values()}))
        and _has_stock_buffers(model.bert.embeddings)
    )


def _has_patched_forward(cls: type[nn.Module]) -> bool:
    """Other packages add methods to these classes, so consider only those that `forward` names."""
    patched_names = find_patched_methods(cls)
    if patched_names & {"forward", "__call__"}:
        return True
    return not patched_names.isdisjoint(inspect.unwrap(cls.forward).__code__.co_names)


def _has_stock_attention(config: Any) -> bool:
    functions = {"sdpa": ALL_ATTENTION_FUNCTIONS["sdpa"], "eager": modeling_bert.eager_attention_forward}
    function = functions.get(config._attn_implementation)
    is_causal = config.is_decoder or getattr(config, "is_causal", False)
    return function is not None and is_library_function(function) and not is_causal


def _is_stock_module(module: nn.Module, reference: nn.Module) -> bool:
    if type(module) is not type(reference):
        return False
    hooks = (hook for name in _HOOK_NAMES for hook in getattr(module, name).values())
    if any(getattr(hook, "__module__", None) != _OUTPUT_CAPTURE_MODULE for hook in hooks):
        return False
    overridden_names = find_overridden_methods(module, type(module))
    if hasattr(module, "_original_forward") and is_library_function(module.forward):
        overridden_names -= {"forward"}  # accelerate's wrapper for mixed precision
    has_same_parameters = _list_parameter_names(module) == _list_parameter_names(reference)
    return not overridden_names and has_same_parameters and _has_stock_options(module, reference)


def _list_parameter_names(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_parameters(recurse=False)}


def _has_stock_options(module: nn.Module, reference: nn.Module) -> bool:
    """Compare scalars such as `scaling`, `max_norm` and `gradient_checkpointing`."""
    for name in vars(module).keys() - _FREE_ATTRIBUTES:
        expected = getattr(reference, name, NotImplemented)
        if isinstance(expected, int | float | None) and not name.startswith("_"):
            actual = getattr(module, name)
            if torch.is_tensor(actual) or actual != expected:
                return False
    return True


def _has_stock_buffers(embeddings: Any) -> bool:
    position_ids = embeddings.position_ids.flatten().cpu()
    return torch.equal(position_ids, torch.arange(len(position_ids))) and not embeddings.token_type_ids.any()


def _has_gradient_hooks(parameter: nn.Parameter) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
