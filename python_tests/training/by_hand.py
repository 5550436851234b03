"""The rule of "Step by Step", one sample at a time through autograd, written apart from the library."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn


def product(model):
    return math.prod(
        torch.linalg.matrix_norm(m.weight.detach().double(), 2).item()
        for m in model.modules()
        if isinstance(m, nn.Linear)
    )


def per_sample_gradients(model, x, y, loss):
    """For each trained parameter, [N, ...]; and the mean loss."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    values = [loss(model(x[i : i + 1]), None if y is None else y[i : i + 1]) for i in range(len(x))]
    rows = [torch.autograd.grad(value, parameters, materialize_grads=True) for value in values]
    return [torch.stack(column) for column in zip(*rows)], torch.stack(values).mean().item()


def descend(model, batches, lr, rate, *, start=0, scale=None, loss=F.mse_loss):
    """A trained copy, the losses, and the paper's bound on each parameter's norm at the end."""
    model = copy.deepcopy(model)
    parameters = [p for p in model.parameters() if p.requires_grad]
    scales, losses, bounds = [scale] * len(parameters), [], None
    for step, (x, y) in enumerate(batches, 1):
        gradients, value = per_sample_gradients(model, x, y, loss)
        losses.append(value)
        if step == start + 1:
            bounds = [
                torch.linalg.norm(p.detach(), 2).item() if p.ndim <= 2 else math.nan for p in parameters
            ]
        for k, (parameter, each) in enumerate(zip(parameters, gradients)):
            alpha, denominator = lr, each.flatten(1).norm(dim=1).sum().item() / 2
            if rate is not None and step > start:
                if scales[k] is None and denominator > 0:
                    scales[k] = lr * denominator / rate(step - start)
                budget = (scales[k] or 0) * rate(step - start)
                alpha = min(lr, budget / denominator) if denominator else lr
                bounds[k] += 2 * budget / len(x)
            parameter.data -= alpha * each.mean(0)
    return model, losses, bounds


def assert_same_weights(model, other, rtol=1e-10):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=rtol, atol=rtol / 100)
