"""libvit.so through ctypes, for the tests of the C interface."""

import ctypes
import json
import os
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int32, c_size_t, c_void_p

from support import BUILD, IMAGE, MODELS, ProgramTest

LIBRARY = BUILD / "bindings" / "c" / "libvit.so"
OK, ERROR, NO_DEVICE = 0, 1, 2
PRECISIONS = {"fp32": 1, "bf16": 2, "int8": 3}
RGB, BGR, GREY, RGBA, BGRA = range(5)


class Options(ctypes.Structure):
    _fields_ = [("device", c_char_p), ("precision", c_int32), ("map_weights", c_int32)]


class File(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("bytes", c_char_p), ("size", c_size_t)]


class Info(ctypes.Structure):
    SIZES = ("channels", "height", "width", "classes", "embedding_dim", "tokens", "token_dim")
    _fields_ = [*((name, c_size_t) for name in SIZES), ("device", c_char_p), ("precision", c_int32)]


class Pixels(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("width", c_size_t),
        ("height", c_size_t),
        ("stride", ctypes.c_ssize_t),
        ("format", c_int32),
    ]


OUTPUTS = ("logits", "scores", "embeddings", "tokens")
ARRAY = [c_void_p, c_size_t]
ARGUMENTS = {
    "set_num_threads": [c_int32],
    "load": [c_char_p, POINTER(Options), c_void_p],
    "load_folder": [c_char_p, POINTER(Options), c_void_p],
    "load_memory": [*ARRAY, POINTER(Options), c_void_p],
    "free": [c_void_p],
    "get_info": [c_void_p, POINTER(Info)],
    "get_label": [c_void_p, c_size_t, POINTER(c_char_p)],
    "set_image_size": [c_void_p, c_size_t, c_size_t],
    "set_token_merging": [c_void_p, c_double],
    "preprocess_file": [c_void_p, c_char_p, *ARRAY],
    "preprocess_bytes": [c_void_p, *ARRAY, *ARRAY],
    "preprocess_pixels": [c_void_p, POINTER(Pixels), *ARRAY],
    "text_load": [c_char_p, POINTER(Options), c_void_p],
    "text_load_memory": [*ARRAY, POINTER(Options), c_void_p],
    "text_free": [c_void_p],
    "text_embedding_dim": [c_void_p, POINTER(c_size_t)],
    "text_embeddings": [c_void_p, *ARRAY, *ARRAY],
    "set_zero_shot_head": [c_void_p, c_void_p, *ARRAY, c_char_p],
    **{output: [c_void_p, *ARRAY, *ARRAY] for output in OUTPUTS},
}


def floats(values):
    return (c_float * len(values))(*values)


class LibraryTest(ProgramTest):
    program = "classify"

    def setUp(self):
        if "VIT_BUILD_C:BOOL=ON" not in (BUILD / "CMakeCache.txt").read_text():
            self.skipTest("this build has no libvit.so")
        super().setUp()
        self.library = ctypes.CDLL(LIBRARY)
        self.library.vit_last_error.restype = self.library.vit_version.restype = c_char_p
        for name, types in ARGUMENTS.items():
            getattr(self.library, f"vit_{name}").argtypes = types

    def call(self, name, *arguments):
        status = getattr(self.library, f"vit_{name}")(*arguments)
        self.assertEqual(status, OK, self.library.vit_last_error())

    def fails(self, cause, name, *arguments, status=ERROR):
        self.assertEqual(getattr(self.library, f"vit_{name}")(*arguments), status, name)
        self.assertRegex(self.library.vit_last_error().decode(), f"^vit_{name}: .*{cause}")

    def open_with(self, name, *arguments):
        model = c_void_p()
        self.call(name, *arguments, byref(model))
        free = "vit_text_free" if name.startswith("text") else "vit_free"
        self.addCleanup(getattr(self.library, free), model)
        return model

    def load(self, name=MODELS / "vit", **options):
        return self.open_with("load", os.fsencode(name), Options(**options))

    def info(self, model):
        info = Info()
        self.call("get_info", model, info)
        return info

    def filled(self, count, name, *arguments):
        """The output of a call, which must write `count` floats and no more."""
        output = floats([1e9] * (count + 1))
        self.call(name, *arguments, output, count)
        self.assertEqual([value == 1e9 for value in output], [False] * count + [True])
        return output[:count]

    def preprocess(self, model, kind, *source):
        info = self.info(model)
        count = info.channels * info.height * info.width
        return self.filled(count, f"preprocess_{kind}", model, *source)

    def infer(self, output, model, files=(IMAGE,)):
        info = self.info(model)
        widths = {"embeddings": info.embedding_dim, "tokens": info.tokens * info.token_dim}
        values = [value for file in files for value in self.preprocess(model, "file", bytes(file))]
        images, count = floats(values), len(files) * widths.get(output, info.classes)
        result = self.filled(count, output, model, images, len(files))
        self.assertEqual(images[:], values)
        return result

    def answers(self, *flags, model="vit", files=(IMAGE,)):
        """What `classify` says of each file."""
        output = self.succeed("--model", MODELS / model, "--json", "--embed", *flags, *files)
        return [json.loads(line) for line in output.splitlines()]

    def check_close(self, found, expected):
        for one, other in zip(found, expected, strict=True):
            self.assertAlmostEqual(one, other, delta=1e-5)
