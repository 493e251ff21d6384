"""The image libraries, as a user of the programs meets them."""

import unittest
from pathlib import Path

from support import MODELS, ProgramTest

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


class Tests(ProgramTest):
    program = "classify"

    def test_each_damaged_image_gives_one_line_and_its_library_prints_nothing(self):
        names = ["lossy.webp", "lzw.tif", "fax.tif", "jpeg.tif", "rgb.heic", "rgb.avif"]
        files = [FIXTURES / "codecs" / name for name in names] + [FIXTURES / "pictures/cmyk.jpg"]
        (self.folder / "in").mkdir()
        count = 0
        for file in files:
            content = file.read_bytes()
            for at in range(0, len(content), 11):
                damaged = content[:at] + bytes([content[at] ^ 0x58]) + content[at + 1 :]
                (self.folder / "in" / f"{at}{file.name}").write_bytes(damaged)
                count += 1
        output, errors = self.start("--model", MODELS / "vit", "--json", "in").communicate()
        self.assertRegex(errors, r'\A(classify: "in.*\n)+\Z')
        self.assertEqual(len(output.splitlines()) + len(errors.splitlines()), count)


if __name__ == "__main__":
    unittest.main()
