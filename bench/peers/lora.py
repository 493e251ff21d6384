"""Times ViT-Base's training step with LoRA and with patch dropout, beside PEFT in PyTorch."""

import argparse
import json
import re
from functools import partial

from job import BUILD, Work
from turns import (
    Peer,
    Sample,
    SavedResults,
    Turn,
    exclude_memory_so_far,
    parse_arguments,
    positive,
    run_program,
    take_turns,
)

RANK = 8
OUR_FLAGS = {"full": "", "LoRA": f"--lora {RANK}", "patch dropout": "--patch-dropout 0.5"}


def our_turn(flags: str) -> Sample:
    done = run_program(BUILD / "bench/model_bench", *flags.split())
    return Sample(json.loads(done.output)["median_ms"], done.mb)


def peft_step(batch: int, precision: str, threads: int) -> Work:
    """timm's ViT with the same adapters, fused attention and fused AdamW."""
    import timm
    import torch
    from peft import LoraConfig, get_peft_model

    exclude_memory_so_far()
    torch.set_num_threads(threads)
    adapters = LoraConfig(
        r=RANK,
        lora_alpha=16,
        target_modules=["attn.qkv", "attn.proj", "fc1", "fc2"],
        modules_to_save=["head"],
    )
    model = get_peft_model(timm.create_model("vit_base_patch16_224"), adapters)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    images, labels = torch.randn(batch, 3, 224, 224), torch.zeros(batch, dtype=torch.long)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, precision == "bf16"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=positive, default=8)
    arguments = parse_arguments(parser, "bf16")
    batch, threads = arguments.batch, arguments.threads
    saved = SavedResults("lora.json")
    for precision in ("fp32", "bf16"):
        row = f"train, base/16, batch {batch}, {precision}"
        if arguments.prepare or not re.search(arguments.only, row):
            continue
        common = "--json --device cpu --mode train --model base --patch 16 --seconds 0"
        common += f" --threads {threads} --batch {batch} --precision {precision}"
        engines: dict[str, Turn | Peer] = {
            name: partial(our_turn, f"{common} {flags}") for name, flags in OUR_FLAGS.items()
        }
        engines["PEFT"] = Peer(partial(peft_step, batch, precision, threads))
        results = take_turns(engines, arguments.turns)
        saved.add(row, results)
        full, lora, dropping, peft = results.values()
        print(
            f"  LoRA takes {lora['ms'] / full['ms']:.0%} of the time and",
            f"{lora['mb'] / full['mb']:.0%} of the memory,",
            f"and is {peft['ms'] / lora['ms']:.2f} times as fast as PEFT.",
            f"Patch dropout is {full['ms'] / dropping['ms']:.2f} times as fast.",
        )


if __name__ == "__main__":
    main()
