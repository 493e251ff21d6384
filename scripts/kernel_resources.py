"""Compiles the kernels, and prints the hot ones' registers, shared memory and blocks per SM.

It fails if one of them spills registers or keeps an array in local memory.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# What one SM has: resident threads, and KB of shared memory. All have 65,536 registers.
LIMITS = {75: (1024, 64), 80: (2048, 164), 89: (1536, 100), 90: (2048, 228)}
HOT = re.compile(
    r"Attention(Forward|Backward)<((Group|Warp)Cores, (32|64|80)|PlainCores, 64)(, true)?"
    r"|LinearActivation(Backward)?<GemmSizes\{8, 128"
    r"|(AddAndNormalize|NormalizeBackward)<bf16, 8, 3|AdamStep"
    r"|(BiasActivation|Gate|Rotate|SumStrips)<bf16, 8"
    r"|UnitMeanKeys<bf16|FindBestTargets|AverageMembers<bf16, 8"
)


@dataclass(frozen=True)
class Kernel:
    name: str
    threads: int
    shared_bytes: int
    registers: int
    local_bytes: int

    def runs_on(self, target: int) -> bool:
        if "GroupCores" in self.name or "LinearActivation" in self.name:
            return target == 90
        return target >= 80 or not re.search("bf16|WarpCores", self.name)

    def blocks_an_sm(self, target: int) -> int:
        threads, shared_kilobytes = LIMITS[target]
        registers_a_warp = -(-self.registers // 8) * 8 * 32
        warps = 4 * (16384 // registers_a_warp)  # each quarter of the SM has its own registers
        reserved = 1024 if target >= 80 else 0
        by_memory = shared_kilobytes * 1024 // max(self.shared_bytes + reserved, 1)
        return min(threads // self.threads, warps * 32 // self.threads, by_memory)


def compile_for(target: int) -> dict[str, Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        name = "90a" if target == 90 else target
        code = f"-gencode=arch=compute_{name},code=sm_{name}"
        command = f"nvcc -std=c++20 -O3 --expt-relaxed-constexpr {code} -cubin".split()
        command += ["-DVIT_COMPILED", "-I.", "-Iinclude", "--resource-usage", "kernels/cuda.cu"]
        command += ["--Werror", "all-warnings", "-o", f"{folder}/kernels.cubin"]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode != 0 or "Potential Performance Loss" in result.stderr:
        sys.exit(result.stderr)
    report = subprocess.check_output("c++filt", input=result.stdout + result.stderr, text=True)
    report = report.replace("vit::cuda::", "").replace("__nv_bfloat16", "bf16")
    entries = re.findall(
        r"Function properties for void run<(.*), (\d+), (\d+)>\(.*\n\s*(\d+) bytes stack frame.*\n"
        r".*Used (\d+) registers",
        report,
    )
    if len(entries) != report.count("Compiling entry function") or not entries:
        sys.exit(f"cannot read nvcc's report:\n{report}")
    return {
        name: Kernel(name, int(threads), int(shared), int(registers), int(local))
        for name, threads, shared, local, registers in entries
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=int, nargs="+", choices=LIMITS)
    targets = parser.parse_args().targets
    compiled = {target: compile_for(target) for target in targets}

    print("| Kernel | Threads | Shared KB |", " | ".join(f"sm_{t}" for t in targets), "|")
    print("| --- " * (3 + len(targets)) + "|")
    hot = {match[0]: name for name in compiled[targets[0]] if (match := HOT.search(name))}
    for label, name in sorted(hot.items()):
        kernels = {target: compiled[target][name] for target in targets}
        cells = (
            f"{k.registers} / {k.blocks_an_sm(t)}" if k.runs_on(t) else ""
            for t, k in kernels.items()
        )
        kernel = kernels[targets[0]]
        sizes = f"{kernel.threads} | {kernel.shared_bytes / 1024:.0f}"
        label = label.replace("<GemmSizes{8, 128", "")
        print(f"| `{label}{'>' * label.count('<')}` | {sizes} |", " | ".join(cells), "|")

    spills = [
        f"{kernel.name} uses {kernel.local_bytes} bytes of local memory on sm_{target}"
        for target, kernels in compiled.items()
        for kernel in kernels.values()
        if kernel.local_bytes > 0 and HOT.search(kernel.name) and kernel.runs_on(target)
    ]
    sys.exit("\n".join(spills) or None)


if __name__ == "__main__":
    main()
