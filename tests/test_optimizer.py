"""SOAP and the learning rate's schedules."""

import pytest
import torch

from gwkernels.training.optimizer import adapt, descend, learning_rate, make_optimizers
from gwkernels.training.recipe import Optimizer
from gwkernels.training.soap import Soap


def test_the_rate_warms_up_and_falls_to_its_final_share():
    options = Optimizer(rate=2, warmup=3, final=0.2)
    rates = [learning_rate(options, step, 8, []) for step in (0, 1, 3, 4, 8)]
    assert rates == pytest.approx([2 / 4, 2 / 2 * 0.9, 2 * 0.7, 2 * 0.6, 2 * 0.2])


def test_soap_on_matrices_of_one_number_is_adamw_after_its_first_step():
    ours, options = torch.ones(5, requires_grad=True), {"lr": 0.1, "betas": (0.8, 0.9)}
    soap = Soap([{"params": [ours], "shape": (1, 1)}], weight_decay=0.5, mixed=False, **options)
    first, *gradients = torch.randn(30, 5, generator=torch.manual_seed(0))
    ours.grad = first
    soap.step()
    soap.adapt()
    theirs = torch.full((5,), 1 - 0.1 * 0.5, requires_grad=True)  # the first step only decays
    adam = torch.optim.AdamW([theirs], weight_decay=0.5, **options)
    for gradient in gradients:
        ours.grad = theirs.grad = gradient
        soap.step()
        soap.adapt()
        adam.step()
        torch.testing.assert_close(ours, theirs)


def test_the_rate_halves_on_each_plateau():
    options = Optimizer(rate=1, warmup=0, schedule="plateau", patience=1)
    errors = [3, 2, 2, 2, 1, 5, 5]
    rates = [learning_rate(options, 9, 99, errors[:seen]) for seen in range(1, 8)]
    assert rates == [1, 1, 1, 0.5, 0.5, 0.5, 0.25]


def test_soap_beats_adam_on_an_ill_conditioned_fit():
    def final_loss(name):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 8))
        mixing = torch.logspace(0, -2, 16)[:, None] * torch.linalg.qr(torch.randn(16, 16))[0]
        truth, options = torch.randn(16, 8), Optimizer(name=name, rate=0.1, warmup=0)
        optimizers = make_optimizers(model, options)
        for step in range(300):
            rows = torch.randn(64, 16) @ mixing
            loss = (model(rows) - rows @ truth).square().mean()
            loss.backward()
            descend(optimizers, torch.tensor(learning_rate(options, step, 300, [])))
            adapt(optimizers)
        return loss.item()

    assert final_loss("soap") < final_loss("adam") / 10


def test_soaps_step_is_bounded_where_a_new_basis_leaves_a_tiny_square():
    weight = torch.nn.Parameter(torch.zeros(4, 3))
    soap = Soap([{"params": [weight], "shape": (4, 3)}], 0.01, (0.95, 0.99), 0, False)
    weight.grad = torch.ones(4, 3)
    soap.step()
    soap.adapt()
    soap.state[weight]["mean"].fill_(1)
    soap.step()
    assert 0 < weight.norm() <= 4.01 * 0.01 * 12**0.5  # the first bias correction is 2
