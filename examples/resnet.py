"""Train one small ResNet on scikit-learn's digits: flat, on the hyperboloid, and in the ball."""

import argparse
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn as flat

from fmgnn_fast import nn, ops


class Flat:
    """The parts of a ResNet. Each geometry below replaces those that it must."""

    Conv, Norm, ReLU, Head = flat.Conv2d, flat.BatchNorm2d, flat.ReLU, flat.Linear
    pool, add = flat.AdaptiveAvgPool2d(1), staticmethod(torch.add)

    @staticmethod
    def to_points(images):
        return images


class Lorentz(Flat):
    """Any numbers are space coordinates, so the images, the ReLU and the sum stay as they are."""

    Conv, Norm, pool = nn.LorentzConv2d, nn.LorentzBatchNorm2d, nn.LorentzAvgPool2d()

    @staticmethod
    def Head(width, classes):
        return nn.HyperbolicMLR(width, classes, form="lorentz")


class Poincare:
    Conv, Norm, ReLU = nn.PoincareConv2d, nn.PoincareBatchNorm2d, nn.PoincareReLU
    Head, pool, add = nn.HyperbolicMLR, nn.PoincareAvgPool2d(), nn.PoincareResidual()

    @staticmethod
    def to_points(images):
        return ops.expmap0(images.movedim(1, -1), -1.0).movedim(-1, 1)


def conv_and_norm(parts, wide_in, wide_out, size, stride=1):
    return [parts.Conv(wide_in, wide_out, size, stride, size // 2), parts.Norm(wide_out)]


class Block(flat.Module):
    """A block that grows wider also halves the image."""

    def __init__(self, parts, wide_in, wide_out):
        super().__init__()
        grows = wide_out > wide_in
        first = conv_and_norm(parts, wide_in, wide_out, 3, stride=1 + grows)
        self.main = flat.Sequential(
            *first, parts.ReLU(), *conv_and_norm(parts, wide_out, wide_out, 3)
        )
        self.skip = flat.Sequential(*conv_and_norm(parts, wide_in, wide_out, 1, 2) if grows else [])
        self.add, self.relu = parts.add, parts.ReLU()

    def forward(self, x):
        return self.relu(self.add(self.skip(x), self.main(x)))


def train_and_score(parts, epochs):
    torch.manual_seed(0)
    stem = [*conv_and_norm(parts, 1, 32, 3), parts.ReLU()]
    blocks = Block(parts, 32, 32), Block(parts, 32, 64)
    model = flat.Sequential(*stem, *blocks, parts.pool, flat.Flatten(), parts.Head(64, 10))
    model.to(memory_format=torch.channels_last)
    points, optimizer = parts.to_points(images), torch.optim.Adam(model.parameters())
    batches = [train[some] for _ in range(epochs) for some in torch.randperm(len(train)).split(32)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, len(batches))
    start = time.perf_counter()
    for batch in batches:
        optimizer.zero_grad()
        flat.functional.cross_entropy(model(points[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        is_right = model.eval()(points[test]).argmax(1) == labels[test]
    print(f"{parts.__name__:8} {seconds:5.1f} s, test accuracy {is_right.float().mean():.3f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=8)
epochs = parser.parse_args().epochs

digits = load_digits()
images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
train, test = train_test_split(torch.arange(len(labels)), test_size=0.25, random_state=0)
for parts in Flat, Lorentz, Poincare:
    train_and_score(parts, epochs)
