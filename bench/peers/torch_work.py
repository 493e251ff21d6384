"""Jobs in PyTorch: timm's ViT with fused attention and fused AdamW."""

import timm
import torch
from job import MODELS, Job, Work
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

MNIST_MODEL = {
    "img_size": 28, "patch_size": 7, "in_chans": 1, "num_classes": 10, "embed_dim": 64,
    "depth": 4, "num_heads": 4, "mlp_ratio": 2,
}  # fmt: skip


def model_and_images(job: Job) -> tuple[torch.nn.Module, torch.Tensor]:
    if job.model == "mnist":
        return timm.create_model("vit_base_patch16_224", **MNIST_MODEL), torch.randn(
            job.batch, 1, 28, 28
        )
    width, depth, heads = MODELS[job.model]
    model = timm.create_model(
        "vit_base_patch16_224",
        img_size=job.image_size,
        patch_size=job.patch,
        embed_dim=width,
        depth=depth,
        num_heads=heads,
    )
    return model, torch.randn(job.batch, 3, job.image_size, job.image_size)


def attention(job: Job, device: str) -> Work:
    dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32
    shape = (job.batch, job.tokens, 12, job.head_size)
    q, k, v, dy = (torch.randn(shape, device=device, dtype=dtype).transpose(1, 2) for _ in range(4))
    if job.mode == "attention forward":
        return lambda: scaled_dot_product_attention(q, k, v)
    inputs = [x.requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(scaled_dot_product_attention(*inputs), inputs, dy)


def torch_work(job: Job, compiled: bool = False, device: str = "cpu") -> Work:
    if job.mode.startswith("attention"):
        return attention(job, device)
    model, images = (x.to(device) for x in model_and_images(job))
    bf16 = job.precision == "bf16"
    if job.mode == "infer":
        model.eval().requires_grad_(False)
        if bf16:
            model, images = model.bfloat16(), images.bfloat16()
        if job.precision == "int8":
            model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
        forward = torch.compile(model, options={"freezing": True}) if compiled else model
        infer: Work = torch.no_grad()(lambda: forward(images))
        return infer

    forward = torch.compile(model) if compiled else model
    labels = torch.zeros(job.batch, dtype=torch.long, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=device == "cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, bf16, cache_enabled=False):
            loss = cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()

    return step
