"""examples/segmentation.cpp, on images of red and blue halves."""

import re
import struct
import unittest
import zlib

from support import IMAGE, MODELS, ProgramTest, write_png

GREY, PALETTE = 0, 3
COLOURS = [[220, 30, 30], [30, 30, 220]]
FLAGS = ["--model", MODELS / "dinov2_backbone", "--image-size", "16x24", "--classes", "red,blue,no"]
FLAGS += ["--images", "images", "--masks", "train", "--test-images", "images"]
FLAGS += ["--test-masks", "test", "--epochs", 30, "--lr", 0.1]


def write_mask(path, rows, kind=GREY, bits=8):
    """From rows of class numbers. A palette's colours are all alike, so only its indices tell."""

    def chunk(name, content):
        checksum = zlib.crc32(name + content)
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", checksum)

    def packed(row):
        digits = "".join(f"{label:0{bits}b}" for label in row)
        return int(digits, 2).to_bytes(len(digits) // 8, "big")

    header = struct.pack(">IIBBBBB", len(rows[0]), len(rows), bits, kind, 0, 0, 0)
    palette = chunk(b"PLTE", b"\x80\x10\0" * 2**bits) if kind == PALETTE else b""
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + packed(row) for row in rows)))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + palette + pixels + chunk(b"IEND", b"")
    )


def write_rgb_mask(path, rows):
    write_png(path, [[label for label in row for _ in "rgb"] for row in rows])


def halves(number):
    """Each is of another size. Its first row is void, which is 3."""
    width, height = 24 + 8 * (number % 3), 16 + 2 * number
    rows = [
        [(number + (2 * x < width if number & 2 else 2 * y < height)) % 2 for x in range(width)]
        for y in range(height)
    ]
    return rows, [[3] * width, *rows[1:]]


class Tests(ProgramTest):
    program = "segmentation"

    def write_data(self, write=write_mask):
        for number in range(12):
            classes, mask = halves(number)
            name = f"sub/{number}.png"
            image = [[value for label in row for value in COLOURS[label]] for row in classes]
            write_png(self.folder / "images" / name, image)
            write(self.folder / ("train" if number < 8 else "test") / name, mask)

    def scores(self, out):
        output = self.succeed(*FLAGS, "--ignore", 3, "--out", out)
        self.assertIn("left out 4 of the images", output)
        return output[output.index("mIoU") : output.index("the model and")]

    def test_segmentation_learns_and_draws(self):
        self.write_data()
        scores = self.scores("run")
        self.assertGreater(float(re.findall(r"mIoU ([\d.]+)%", scores)[0]), 90)
        self.assertRegex(scores, r"% +red\n.*% +blue\n +- +0.0% +no\n")
        self.assertEqual(self.files_in("run/overlays/sub"), ["10.jpg", "11.jpg", "8.jpg", "9.jpg"])
        self.assertEqual(self.files_in("run/model"), ["model.safetensors"])
        self.check_refused("holds a model", *FLAGS, "--ignore", 3, "--out", "run")

    def test_segmentation_reads_every_kind_of_mask_alike(self):
        self.write_data()
        expected = self.scores("grey")
        for kind, bits in ((PALETTE, 8), (PALETTE, 2), (GREY, 4)):
            self.write_data(lambda path, rows, form=(kind, bits): write_mask(path, rows, *form))
            self.assertEqual(self.scores(f"{kind}-{bits}"), expected)
        self.write_data(write_rgb_mask)
        self.assertEqual(self.scores("rgb"), expected)

    def test_segmentation_names_a_bad_mask_before_it_trains(self):
        self.write_data()
        self.check_refused("label 3 is out of range for 3 classes", *FLAGS, "--out", "run")
        flags = [*FLAGS, "--ignore", 3, "--out", "run"]
        mask = self.folder / "test/sub/9.png"
        write_mask(mask, [[0] * 8] * 4)
        self.check_refused('9.png" has 8 by 4 pixels, and its image 24 by 34', *flags)
        write_mask(mask, [[7] * 24] * 34)
        self.check_refused('9.png": label 7 is out of range', *flags)
        write_mask(mask, halves(9)[1], bits=16)
        self.check_refused("has 16 bits a pixel", *flags)
        mask.write_bytes(IMAGE.read_bytes())
        self.check_refused("holds colours, not class numbers", *flags)
        mask.write_bytes(IMAGE.with_name("grey.jpg").read_bytes())
        self.check_refused("is not a PNG file", *flags)
        mask.rename(mask.with_name("8.jpg"))
        self.check_refused("have one name", *flags)
        mask.with_name("8.jpg").rename(mask.with_name("lost.png"))
        self.check_refused('lost.png" has no image', *flags)
        self.assertFalse((self.folder / "run").exists())


if __name__ == "__main__":
    unittest.main()
