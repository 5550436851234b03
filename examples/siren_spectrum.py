"""Fits a SIREN to a photograph, and finds the top of its NTK's spectrum over all the pixels.

To spread the pixels over processes: torchrun --standalone --nproc-per-node 2 examples/siren_spectrum.py
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from torch import nn

import lipkern

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=128, help="the photograph is shrunk to side x side")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--out", default="siren_spectrum.png")
options = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
if ranks > 1:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
group = dist.group.WORLD if ranks > 1 else None

# The photograph is by Flickr user danielbuechele, under CC BY 2.0, and ships with scikit-learn.
grey = torch.tensor(load_sample_image("china.jpg")).float().mean(2) / 127.5 - 1
picture = F.adaptive_avg_pool2d(grey[None], options.side)[0].to(device)
axis = torch.linspace(-1, 1, options.side, device=device)
pixels = torch.cartesian_prod(axis, axis)
x, y = (whole.tensor_split(ranks)[rank] for whole in (pixels, picture.view(-1, 1)))

torch.manual_seed(0)  # every rank must hold the same weights
model = nn.Sequential(
    nn.Linear(2, 64), lipkern.nn.Sin(30), nn.Linear(64, 64), lipkern.nn.Sin(30), nn.Linear(64, 1)
)
for layer, reach in zip(model[::2], (1 / 2, 0.01, 0.01)):
    nn.init.uniform_(layer.weight, -reach, reach)
model.to(device)

# LipschitzGD.backward sums the gradient over the ranks, and Adam can take it from there.
gradients, adam = (
    lipkern.LipschitzGD(model, 1.0, None, group=group),
    torch.optim.Adam(model.parameters(), 1e-3),
)
for _ in range(options.steps):
    loss = gradients.backward(x, y)
    adam.step()

values, vectors = lipkern.NTKOperator(model, x, group=group).eigenpairs(8)
if group:
    parts = [None] * ranks
    dist.all_gather_object(parts, vectors.cpu())
    vectors = torch.cat(parts)
    dist.destroy_process_group()

if rank == 0:
    panels = {"photograph": picture, f"SIREN, MSE {loss:.3f}": model(pixels).detach()}
    panels |= {f"eigenvalue {k + 1}: {values[k]:.3g}": vectors[:, k] for k in range(len(values))}
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(2, 5).flat, panels.items()):
        axes.imshow(image.reshape(picture.shape).cpu(), cmap="RdBu" if title.startswith("eigen") else "gray")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(options.out)
    print(f"top eigenvalues over {len(pixels):,} pixels: {values.round().tolist()}; wrote {options.out}")
