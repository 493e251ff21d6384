"""Holds child processes to AVX2, with bench/only_avx2.cpp.

ONEDNN_MAX_CPU_ISA does not reach OpenVINO's own kernels, nor ONNX Runtime's.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

from job import BUILD, Work

PACKAGE = BUILD / "package/bench"
LIBRARY = PACKAGE / "libonly_avx2.so"


@contextmanager
def children_held_to_avx2() -> Iterator[None]:
    if not LIBRARY.exists():
        sys.exit(f"there is no {LIBRARY}; run make bench-extras")
    environment = {
        "LD_PRELOAD": str(LIBRARY),
        # The C library chooses its string functions before anything is preloaded.
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD",
        "VIT_CPU": "avx2",
    }
    with patch.dict(os.environ, environment):
        yield


def checked_work(name: str, prepare: Callable[[], Work]) -> Work:
    """Work that fails if it has used AVX-512 or AMX. The calling thread must take part in it."""
    used_more = ctypes.CDLL(str(LIBRARY)).used_more_than_avx2
    used_more.restype = ctypes.c_bool
    work = prepare()

    def checked() -> None:
        work()
        if used_more():
            sys.exit(f"{name} was not held to AVX2")

    return checked
