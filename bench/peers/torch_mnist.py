"""The benchmark's model in PyTorch: timm's ViT (fused attention) with fused Adam."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from timm.models.vision_transformer import VisionTransformer
from workload import CLASSES, SIDE, Workload, read_training_set


def epoch_seconds(work: Workload, data: Path, threads: int) -> Iterator[float]:
    """Trains for as many epochs as are asked for, and yields the time of each."""
    torch.set_num_threads(threads)
    images, labels = (torch.from_numpy(array) for array in read_training_set(data))
    model = VisionTransformer(
        img_size=SIDE,
        patch_size=work.patch,
        in_chans=1,
        num_classes=CLASSES,
        embed_dim=work.width,
        depth=work.depth,
        num_heads=work.heads,
        mlp_ratio=(work.mlp + 0.5) / work.width,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    while True:
        start = time.perf_counter()
        for batch in torch.randperm(len(labels)).split(work.batch):
            loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield time.perf_counter() - start
