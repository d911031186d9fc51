import copy
from unittest import mock

import pytest
import torch

from hf_codenet import MuonAdamW, UserError, build_model, build_tokenizer
from hf_codenet.training.cuda_graphs import CudaGraphRunner


@pytest.fixture
def model():
    torch.manual_seed(0)
    return build_model(build_tokenizer("int x = 1;"), hidden_size=16, heads=2, feed_forward=48)


def is_hidden_matrix(name):
    return name.endswith(("dense.weight", "query.weight", "key.weight", "value.weight"))


def run_steps(model, optimizers, step_count=3):
    """Apply seeded random gradients, and return each parameter's change."""
    generator, initial = torch.Generator().manual_seed(0), copy.deepcopy(model.state_dict())
    for _ in range(step_count):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.randn(parameter.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    return {name: parameter.detach() - initial[name] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("use_muon", [False, True])
def test_updates_match_torch_optimizers(use_muon, model):
    reference = copy.deepcopy(model)
    matrices = [parameter for name, parameter in reference.named_parameters() if is_hidden_matrix(name)]
    others = [parameter for name, parameter in reference.named_parameters() if not is_hidden_matrix(name)]
    adam_options = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6}
    matrix_optimizer = (
        torch.optim.Muon(matrices, lr=0.02, weight_decay=0.5)
        if use_muon
        else torch.optim.AdamW(matrices, weight_decay=0.5, **adam_options)
    )
    expected = run_steps(
        reference, [matrix_optimizer, torch.optim.AdamW(others, weight_decay=0, **adam_options)]
    )
    actual = run_steps(
        model, [MuonAdamW(model, muon_lr=0.02 if use_muon else None, weight_decay=0.5, **adam_options)]
    )
    for name, change in expected.items():
        tolerance = 0.05 if use_muon and is_hidden_matrix(name) else 1e-4  # torch's Muon uses bfloat16
        assert (actual[name] - change).norm() <= tolerance * change.norm(), name


def test_state_dict_round_trip_continues_exactly(model):
    optimizer = MuonAdamW(model)
    run_steps(model, [optimizer])
    restored_model = copy.deepcopy(model)
    restored = MuonAdamW(restored_model)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert set(optimizer.state_dict()["state"][0]) == {"mean", "square", "count"}
    torch.testing.assert_close(
        run_steps(restored_model, [restored]), run_steps(model, [optimizer]), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"tie_word_embeddings": True}, {"freeze_positions": True}, {"layers": 3, "max_length": 16}],
)
def test_unnamed_parameters_are_grouped_as_named_ones(options):
    model = build_model(build_tokenizer("int x;"), hidden_size=16, heads=2, feed_forward=16, **options)
    groups = [{"params": [p for p in model.parameters() if p.requires_grad], "weight_decay": 0.3}]
    actual, expected = (
        [(list(map(id, group["params"])), group["weight_decay"]) for group in optimizer.param_groups]
        for optimizer in (MuonAdamW(groups), MuonAdamW(model, weight_decay=0.3))
    )
    assert actual == expected


def test_unidentifiable_parameters_are_rejected(model):
    with pytest.raises(UserError, match="pass the model"):
        MuonAdamW(model.cls.parameters())


def test_cuda_graph_is_captured_and_replayed_on_given_device(monkeypatch):
    cuda, device = mock.MagicMock(), torch.device("cuda", 1)
    monkeypatch.setattr("hf_codenet.training.cuda_graphs.torch.cuda", cuda)
    runner = CudaGraphRunner(lambda inputs: None, device)
    for _ in range(2):
        runner({"x": torch.zeros(1)})
    names = ("device().__enter__", "CUDAGraph().capture_begin", "CUDAGraph().replay", "device().__exit__")
    assert [names.index(call[0]) for call in cuda.mock_calls if call[0] in names] == [0, 1, 3, 0, 2, 3]
    assert cuda.Stream.call_args.args == cuda.device.call_args.args == (device,)
