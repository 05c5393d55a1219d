"""The compact STM-CapsNet as it is usually written in PyTorch: with the tensor of all votes.

It has the layers, sizes and loss of the library's, for images of 32 by 32 by 3. Nothing here
imports the library, and the library does not depend on PyTorch.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

TYPES, CHILD_DIM, CLASSES, CLASS_DIM = 16, 8, 10, 16
VOTE_SCALE = 6 * CLASSES / (64 * TYPES)


def e_squash(s: Tensor) -> Tensor:
    length = (s.square().sum(-1, keepdim=True) + 1e-12).sqrt()
    return s * ((1 - torch.exp(-length)) / length)


def unit(inputs: int, filters: int, stride: int = 1) -> nn.Module:
    """With a stride, Keras pads only after the image."""
    return nn.Sequential(
        *[nn.ZeroPad2d((0, 1, 0, 1))] * (stride == 2),
        nn.Conv2d(inputs, filters, 3, stride, padding=2 - stride, bias=False),
        nn.BatchNorm2d(filters, eps=1e-3),
        nn.ReLU(inplace=True),
    )


class STMCapsNet(nn.Module):
    """`regions` says which of the five shared matrices serves each of the 8 by 8 places."""

    def __init__(self, regions: np.ndarray) -> None:
        super().__init__()
        sizes = ((3, 24), (24, 48, 2), (48, 48), (48, 96, 2), (96, 96))
        self.stem = nn.Sequential(*(unit(*size) for size in sizes))
        self.by_channel = nn.Sequential(nn.Conv2d(96, 12, 1), nn.ReLU(), nn.Conv2d(12, 96, 1))
        self.by_place = nn.Conv2d(96, 1, 1, bias=False)
        self.primary = nn.Conv2d(96, TYPES * CHILD_DIM, 1)
        self.matrices = nn.ParameterList(
            [0.2 * torch.randn(5 * TYPES, CLASSES, CHILD_DIM, CLASS_DIM)]
        )
        self.matrix_of = torch.tensor(np.add.outer(regions * TYPES, np.arange(TYPES)).ravel())
        self.decoder = nn.Sequential(
            *(nn.Linear(CLASSES * CLASS_DIM, 128), nn.ReLU()),
            *(nn.Linear(128, 128), nn.ReLU()),
            *(nn.Linear(128, 32 * 32 * 3), nn.Sigmoid()),
        )

    def forward(self, images: Tensor) -> Tensor:
        """From `(batch, 32, 32, 3)` in 0..255 to the class capsules."""
        x = self.stem(images.permute(0, 3, 1, 2) / 255)
        x = x + x * torch.sigmoid(self.by_channel(x.mean((2, 3), keepdim=True)) + self.by_place(x))
        children = e_squash(self.primary(x).permute(0, 2, 3, 1).reshape(len(x), -1, CHILD_DIM))
        matrices = VOTE_SCALE * self.matrices[0][self.matrix_of]
        votes = torch.einsum("bid,ijde->bije", children, matrices)
        logits = votes.new_zeros(votes.shape[:3])
        for step in range(3):
            parents = e_squash((logits.softmax(-1)[..., None] * votes).sum(1))
            if step < 2:
                logits = logits + (votes * parents[:, None]).sum(-1)
        return parents

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        poses, targets = self(images), functional.one_hot(labels, CLASSES)
        lengths = poses.norm(dim=-1)
        present, absent = (0.9 - lengths).relu().square(), (lengths - 0.1).relu().square()
        margin = (targets * present + 0.5 * (1 - targets) * absent).sum(-1)
        decoded = self.decoder((poses * targets[..., None]).flatten(1))
        errors = (decoded - images.flatten(1) / 255).square().sum(-1)
        l2 = sum(weight.square().sum() for weight in self.parameters() if weight.ndim == 4)
        return (margin + 0.0005 * errors).mean() + 1e-4 * l2


def train(model: STMCapsNet, optimizer: torch.optim.Optimizer, *batches: Tensor) -> None:
    """On images and labels whose first axis counts the batches."""
    for images, labels in zip(*batches, strict=True):
        optimizer.zero_grad()
        model.loss(images, labels).backward()
        optimizer.step()
