"""The work of bench/device_bench.cpp in PyTorch, in each of the ways that may be its fastest.

Prints a JSON object: for each way its median milliseconds, or why it did not run.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

Work = Callable[[], object]

MNIST_MODEL = {
    "img_size": 28, "patch_size": 7, "in_chans": 1, "num_classes": 10, "embed_dim": 64,
    "depth": 4, "num_heads": 4, "mlp_ratio": 2,
}  # fmt: skip


def milliseconds(work: Work, device: str) -> float:
    def each(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start) / calls

    each(3)
    calls = int(min(max(50 / each(1), 1), 1000))
    return statistics.median(each(calls) for _ in range(7))


def as_graph(prepare: Callable[[], Work]) -> Work:
    work = prepare()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return lambda: (graph.replay(), work)  # `work` keeps the model's memory alive


def has_bf16(device: str) -> bool:
    return device == "cuda" and torch.cuda.get_device_capability()[0] >= 8


def attention(arguments: argparse.Namespace, backend: SDPBackend) -> Work:
    dtype = torch.bfloat16 if has_bf16(arguments.device) else torch.float32
    shape = (arguments.batch, arguments.tokens, 12, 64)
    q, k, v, dy = (
        torch.randn(shape, device=arguments.device, dtype=dtype).transpose(1, 2).requires_grad_()
        for _ in range(4)
    )

    def work() -> object:
        with sdpa_kernel(backend):
            return torch.autograd.grad(scaled_dot_product_attention(q, k, v), (q, k, v), dy)

    return work


def model_step(arguments: argparse.Namespace, compiled: bool) -> Work:
    import timm

    device, mnist = arguments.device, arguments.work == "mnist"
    name = f"vit_{arguments.model.removeprefix('ViT-').lower()}_patch16_224"
    model = timm.create_model(name, **(MNIST_MODEL if mnist else {})).to(device)
    images = torch.randn(arguments.batch, *((1, 28, 28) if mnist else (3, 224, 224)), device=device)
    labels = torch.zeros(arguments.batch, dtype=torch.long, device=device)
    forward = torch.compile(model) if compiled else model
    if arguments.work == "infer":
        if has_bf16(device):
            model.bfloat16()
            images = images.bfloat16()
        model.eval().requires_grad_(False)
        return lambda: forward(images)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=device == "cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, has_bf16(device), cache_enabled=False):
            loss = cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()

    return step


def ways(arguments: argparse.Namespace) -> dict[str, Callable[[], Work]]:
    if arguments.work == "attention":
        names = ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION")
        plain = {name: partial(attention, arguments, getattr(SDPBackend, name)) for name in names}
    else:
        plain = {"eager": partial(model_step, arguments, False)}
        if arguments.device == "cuda":
            plain["compiled"] = partial(model_step, arguments, True)
    graphs = {f"{name}, graph": partial(as_graph, prepare) for name, prepare in plain.items()}
    return {**plain, **graphs} if arguments.device == "cuda" else {**plain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["attention", "train", "infer", "mnist"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="ViT-Base")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=197)
    arguments = parser.parse_args()

    results: dict[str, float | str] = {}
    for name, prepare in ways(arguments).items():
        try:
            results[name] = milliseconds(prepare(), arguments.device)
        except (ImportError, RuntimeError) as error:
            results[name] = str(error).strip().splitlines()[0]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
