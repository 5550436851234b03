"""Trains digits classifiers with and without a limit on their constant, and plots certified accuracy."""

import argparse

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import lipkern

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=400)
parser.add_argument("--out", default="certify_digits.png")
options = parser.parse_args()

torch.manual_seed(0)
images, digits = map(torch.as_tensor, load_digits(return_X_y=True))
x, (test, train) = images.float() / 16, torch.randperm(len(digits)).tensor_split([360])
distances = torch.linspace(0, 1.2, 121)
figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()

for target in (None, 10.0, 3.0):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    adam = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(options.epochs):
        adam.zero_grad()
        F.cross_entropy(model(x[train]), digits[train]).backward()
        adam.step()
        if target:
            lipkern.project_(model, target)
    radii = lipkern.certified_radius(model, x[test], digits[test])
    certified, label = (
        (radii > distances[:, None]).double().mean(1),
        f"norm product at most {target}" if target else "no limit",
    )
    axes.plot(distances, certified, label=label)
    print(f"{label}: {certified[0]:.1%} right, and {certified[50]:.1%} certified at a distance of 0.5")

axes.set(xlabel="Euclidean radius, with pixels in [0, 1]", ylabel="certified accuracy on held-out digits")
axes.legend()
figure.savefig(options.out)
print(f"wrote {options.out}")
