"""Compiles each header alone, in the header-only form, with the flags that built src/cpu.cpp."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def compiler() -> list[str]:
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    flags: list[str] = []
    for entry in entries:
        if entry["file"].endswith(("src/cpu.cpp", "common/ranks.cpp")):
            words = shlex.split(entry["command"])
            flags += words[1 if flags else 0 : words.index("-o")]
    return [flag for flag in flags if flag != "-DVIT_COMPILED"] + ["-Werror", "-fsyntax-only"]


def main() -> None:
    command = [*compiler(), "-x", "c++", "-"]

    def compiles(header: Path) -> bool:
        source = f'#include "{header}"'
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            print(f"{header.relative_to(ROOT)}:", *errors[:2], sep="\n  ", flush=True)
        return result.returncode == 0

    headers = sorted((ROOT / "include").rglob("*.hpp"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = sum(pool.map(compiles, headers))
    print(f"{passed} of {len(headers)} headers compile alone")
    sys.exit(0 if passed == len(headers) else 1)


if __name__ == "__main__":
    main()
