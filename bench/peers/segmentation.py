"""Trains a segmentation head on CamVid with examples/segmentation and with PyTorch, by one recipe.

It prints each side's mIoU and seconds, and fails if the mIoUs are more than a point apart.
"""

import argparse
import math
import re
import sys
import time
from pathlib import Path

import numpy as np
import torch
from images import run
from job import BUILD
from PIL import Image
from torch.nn.functional import cross_entropy, interpolate
from transformers import AutoModel

CLASSES = "sky,building,pole,road,pavement,tree,sign,fence,car,pedestrian,bicyclist"
COUNT = VOID = 11
HEIGHT, WIDTH, PATCH = 252, 336, 14
EPOCHS, BATCH, LR = 10, 8, 1e-2
WARMUP, DECAY, CLIP = 0.1, 0.05, 1.0  # the defaults of vit::Recipe
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def with_vit(model: str, data: Path, split: str, out: Path) -> tuple[float, float]:
    command: list[object] = [BUILD / "examples/segmentation", "--device", "cpu", "--model", model]
    command += ["--images", data / "train", "--masks", data / "trainannot"]
    command += ["--test-images", data / split, "--test-masks", data / f"{split}annot"]
    command += ["--classes", CLASSES, "--ignore", VOID, "--image-size", f"{HEIGHT}x{WIDTH}"]
    command += ["--epochs", EPOCHS, "--batch-size", BATCH, "--lr", LR, "--out", out]
    seconds, output = run(command)
    print(output, file=sys.stderr)
    return float(re.findall(r"mIoU ([\d.]+)%", output)[-1]), seconds


@torch.no_grad()
def patch_tokens(backbone: torch.nn.Module, files: list[Path]) -> torch.Tensor:
    tokens = []
    for first in range(0, len(files), 2):
        images = [
            Image.open(file).convert("RGB").resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
            for file in files[first : first + 2]
        ]
        pixels = (torch.from_numpy(np.stack(images)) / 255 - MEAN) / DEVIATION
        tokens.append(backbone(pixels.permute(0, 3, 1, 2)).last_hidden_state[:, 1:])
    return torch.cat(tokens)


def pixel_logits(head: torch.nn.Module, tokens: torch.Tensor, size: torch.Size) -> torch.Tensor:
    grid = head(tokens).transpose(1, 2).unflatten(2, (HEIGHT // PATCH, WIDTH // PATCH))
    return interpolate(grid.contiguous(), size, mode="bilinear", align_corners=False)


def train_head(tokens: torch.Tensor, masks: torch.Tensor) -> torch.nn.Module:
    head = torch.nn.Linear(tokens.shape[2], COUNT)
    torch.nn.init.trunc_normal_(head.weight, std=0.02)
    torch.nn.init.zeros_(head.bias)
    groups = [{"params": [head.weight]}, {"params": [head.bias], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=LR, weight_decay=DECAY)
    updates = EPOCHS * math.ceil(len(tokens) / BATCH)
    warmup = round(WARMUP * updates)

    def share_of_rate(update: int) -> float:
        if update < warmup:
            return (update + 1) / warmup
        return (1 + math.cos(math.pi * (update - warmup) / (updates - warmup))) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_rate)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(tokens)).split(BATCH):
            logits = pixel_logits(head, tokens[batch], masks.shape[1:])
            optimizer.zero_grad()
            cross_entropy(logits, masks[batch].long(), ignore_index=VOID).backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), CLIP)
            optimizer.step()
            schedule.step()
    return head


def with_pytorch(model: str, data: Path, split: str) -> tuple[float, float]:
    """Its time leaves out the imports, and it neither saves a model nor draws overlays."""
    start = time.perf_counter()
    torch.manual_seed(0)
    backbone = AutoModel.from_pretrained(model).eval()
    files = sorted((data / "train").glob("*.png"))
    masks = [
        Image.open(data / "trainannot" / file.name).resize(
            (WIDTH, HEIGHT), Image.Resampling.NEAREST
        )
        for file in files
    ]
    head = train_head(patch_tokens(backbone, files), torch.from_numpy(np.stack(masks)))

    head.requires_grad_(False)
    confusion = torch.zeros(COUNT, COUNT, dtype=torch.int64)
    files = sorted((data / split).glob("*.png"))
    for file, tokens in zip(files, patch_tokens(backbone, files), strict=True):
        mask = torch.from_numpy(np.array(Image.open(data / f"{split}annot" / file.name))).long()
        predicted = pixel_logits(head, tokens[None], mask.shape)[0].max(0).indices
        pairs = (mask * COUNT + predicted)[mask != VOID]
        confusion += pairs.bincount(minlength=COUNT * COUNT).view(COUNT, COUNT)
    iou = 100 * confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
    print("PyTorch's IoUs:", *(f"{value:.1f}" for value in iou.tolist()), file=sys.stderr)
    return iou.nanmean().item(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CamVid, with train, trainannot, test and so on")
    parser.add_argument("--model", default="facebook/dinov2-small", help="or a DINOv2's folder")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--out", type=Path, help="keeps vit's model and overlays")
    arguments = parser.parse_args()
    data, split = arguments.data.resolve(), arguments.split
    model = arguments.model
    model = str(Path(model).resolve()) if Path(model).is_dir() else model

    # `run` works in a temporary folder.
    ours = with_vit(model, data, split, arguments.out.resolve() if arguments.out else Path("run"))
    theirs = with_pytorch(model, data, split)
    print(f"| CamVid {split} | mIoU | Time |\n| --- | --- | --- |")
    for name, (score, seconds) in (("vit", ours), ("PyTorch", theirs)):
        print(f"| {name} | {score:.2f}% | {seconds:.0f} s |")
    if abs(ours[0] - theirs[0]) > 1:
        sys.exit("the mIoUs are more than a point apart")


if __name__ == "__main__":
    main()
