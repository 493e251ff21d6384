"""image_search, as a user runs it."""

import ast
import fcntl
import json
import math
import os
import random
import re
import shutil
import signal
import struct
import time
import unittest
from array import array

from support import FIXTURES, IMAGE, MODELS, ProgramTest, read_tensors, write_png

MODEL = MODELS / "dinov2_backbone"
WIDTH = 8


def read_npy(path):
    """The header's dict and the bytes after it."""
    content = path.read_bytes()
    start = 10 + int.from_bytes(content[8:10], "little")
    return ast.literal_eval(content[10:start].decode()), content[start:]


def write_npy(path, dtype, shape, data):
    header = repr({"descr": dtype, "fortran_order": False, "shape": shape}).encode().ljust(245)
    path.write_bytes(b"\x93NUMPY\x01\x00\xf6\x00" + header + b"\n" + data)


def unit(values):
    return [value / math.hypot(*values) for value in values]


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


class Tests(ProgramTest):
    program = "image_search"

    def setUp(self):
        super().setUp()
        self.folder = self.folder.resolve()
        self.index = self.folder / "index"

    def draw(self, *names):
        for name in names:
            noise = random.Random(os.fsencode(name))
            write_png(self.folder / name, [noise.randbytes(12) for _ in range(4)])

    def search(self, *flags, model=MODEL, status=0):
        """The results. What was said on stderr is left in `self.said`."""
        process = self.start(
            "--model", model, "--index", "index", "--json", *flags, errors="replace"
        )
        output, self.said = process.communicate()
        self.assertEqual(process.returncode, status, self.said)
        return [json.loads(line) for line in output.splitlines()]

    def update(self, *folders, embedded=0, dropped=0, **options):
        self.search(*folders, **options)
        self.assertRegex(self.said, rf"(?m)^{embedded:,} embedded, {dropped} dropped, ")

    def refuse(self, cause, *flags, model=MODEL):
        self.check_refused(cause, "--model", model, "--index", "index", *flags)

    def rows(self):
        """Each file's embedding, read from the arrays as NumPy would."""
        files, records = read_npy(self.index / "files.npy")
        embeddings, data = read_npy(self.index / "embeddings.npy")
        (count,) = files["shape"]
        self.assertEqual(embeddings["shape"], (count, WIDTH))
        values = array("f", data)
        found = {}
        records = struct.iter_unpack(f"<3q64s{files['descr'][-1][1][2:]}s", records)
        for row, (*_, path) in enumerate(records):
            name = os.path.relpath(os.fsdecode(path.rstrip(b"\0")), self.folder)
            found[name] = values[row * WIDTH : (row + 1) * WIDTH].tolist()
        self.assertEqual((len(found), len(values)), (count, count * WIDTH))
        return found

    def embeddings_of(self, *names, model=MODEL):
        output = self.succeed("--model", model, "--json", "--embed", *names, program="classify")
        return [unit(json.loads(line)["embedding"]) for line in output.splitlines()]

    def check_holds(self, *names):
        rows = self.rows()
        self.assertEqual(sorted(rows), sorted(names))
        for name, expected in zip(names, self.embeddings_of(*names), strict=True):
            self.assertLess(math.dist(rows[name], expected), 1e-5, name)

    def put_rows(self, rows):
        """Makes an index of these embeddings, whose files are 0, 1 and so on."""
        self.search(IMAGE)
        dtype = [("size", "<i8"), ("modified", "<i8"), ("indexed", "<i8")]
        dtype += [("layout", "|i1", (8, 8)), ("path", "|S8")]
        records = (struct.pack("<3q64x8s", 0, 0, 0, b"%d" % i) for i in range(len(rows)))
        write_npy(self.index / "files.npy", dtype, (len(rows),), b"".join(records))
        data = array("f", (value for row in rows for value in row)).tobytes()
        write_npy(self.index / "embeddings.npy", "<f4", (len(rows), len(rows[0])), data)

    def test_search_by_example_is_exact_on_any_threads(self):
        noise = random.Random(1)
        rows = [unit([noise.gauss(0, 1) for _ in range(WIDTH)]) for _ in range(5000)]
        (query,) = self.embeddings_of(IMAGE)
        rows[4095] = rows[4096] = rows[4999] = query
        self.put_rows(rows)
        best = sorted(range(5000), key=lambda row: -dot(rows[row], query))[:20]
        for threads in (1, 3):
            found = self.search("--like", IMAGE, "--top", 20, "--threads", threads)
            self.assertEqual([each["file"] for each in found], [str(row) for row in best])
            for each in found:
                self.assertAlmostEqual(each["score"], dot(rows[each["row"]], query), delta=1e-5)
        self.assertEqual(len(self.search("--like", IMAGE)), 10)
        self.assertEqual(len(self.search("--like", IMAGE, "--top", 9999)), 5000)
        (self.folder / "4095").touch()
        plain = self.succeed("--model", MODEL, "--index", "index", "--like", IMAGE, "--top", 1)
        self.assertEqual(plain, " 1.0000  4095\n")

    def test_search_by_text_gives_the_cosines_of_transformers(self):
        self.needs_tokenizers()
        outputs = read_tensors(MODELS / "encoder_outputs.safetensors")
        self.draw("in/a.png", "in/b.png")
        for name in ("clip", "siglip"):
            shutil.rmtree(self.index, ignore_errors=True)
            image = unit(outputs[f"{name}.embedding"])
            text = unit(outputs[f"{name}.texts"][len(image) : 2 * len(image)])
            query = ["in", IMAGE, "--text", "a photo of a honey bee."]
            found = self.search(*query, model=MODELS / name)
            scores = {each["file"]: each["score"] for each in found}
            self.assertEqual(list(scores.values()), sorted(scores.values(), reverse=True))
            self.assertAlmostEqual(scores[str(IMAGE)], dot(image, text), delta=1e-4)
            # The image tower could not be loaded there, so it is not loaded at all.
            self.assertEqual(self.search(*query, "--device", "cuda", model=MODELS / name), found)
        self.search("--text", "<script>", "--html", "sheet.html", model=MODELS / "siglip")
        self.assertIn(b"<h1>&#60;script&#62;</h1>", self.content("sheet.html"))

    def test_search_groups_duplicates_across_blocks(self):
        noise = random.Random(2)
        rows = [unit([noise.gauss(0, 1) for _ in range(64)]) for _ in range(1700)]
        for row, angle in ((1699, 0), (767, 0.2), (768, 0.7), (100, 1.5)):  # a chain, and a miss
            rows[row] = [math.cos(angle), math.sin(angle)] + [0] * 62
        rows[5] = rows[1600] = rows[3]
        self.put_rows(rows)
        for row in range(len(rows)):
            (self.folder / str(row)).touch()

        def groups(*flags):
            found = self.search("--duplicates", *flags)
            return [(each["group"], each["row"], each["nearest"]) for each in found]

        same = [(1, 3, "5"), (1, 5, "3"), (1, 1600, "3")]
        chain = [(2, 767, "1699"), (2, 1699, "767"), (2, 768, "767")]
        self.assertEqual(groups("--threads", 1), same + chain)
        self.assertEqual(groups("--threads", 3), same + chain)
        self.assertEqual(groups("--threshold", 0.975), same + chain[:2])
        self.assertEqual(groups("--threshold", 1), same)
        self.assertEqual(groups("--top", 1), same)
        self.assertAlmostEqual(self.search("--duplicates")[-1]["score"], math.cos(0.5), delta=1e-5)

    def test_search_tells_copies_from_images_with_another_layout(self):
        def save(name, side, shade):
            cells = [4 * at // side for at in range(side)]
            rows = [[shade(y, x) for x in cells for _ in "rgb"] for y in cells]
            write_png(self.folder / "in" / name, rows)

        save("a.png", 64, lambda y, x: 100 + 20 * x)
        save("b.png", 32, lambda y, x: 103 + 20 * x)
        save("c.png", 64, lambda y, x: 100 + 20 * y)
        self.update("in", embedded=3)
        write_npy(self.index / "embeddings.npy", "<f4", (3, 1), struct.pack("<3f", 1, 1, 1))
        self.assertEqual([each["row"] for each in self.search("--duplicates")], [0, 1])
        self.assertEqual(len(self.search("--duplicates", "--threshold", 0.9)), 3)

    def test_search_embeds_only_new_and_changed_images_and_drops_deleted_ones(self):
        names = [f"in/{i:02}.png" for i in range(70)]
        self.draw(*names, "in/sub/deep/a.png", "in/last/b.png")
        self.update("in", "--threads", 2, embedded=72)
        before = self.content("index/embeddings.npy")
        (self.folder / "link").symlink_to("in")
        self.update("./in/", "link", self.folder / "in/sub")
        self.assertEqual(self.content("index/embeddings.npy"), before)

        self.draw("other.png", longer := f"in/{'long' * 50}.png")
        (self.folder / "other.png").replace(self.folder / names[1])
        os.utime(self.folder / names[1], (1, 1))  # an older file, of the same size
        (self.folder / names.pop(0)).unlink()
        (self.folder / "in/last/b.png").unlink()
        shutil.rmtree(self.folder / "in/sub")
        self.update("in", embedded=2, dropped=3)
        self.check_holds(*names, longer)
        self.assertEqual(self.rows().keys(), {*names, longer})
        _, records = read_npy(self.index / "files.npy")
        stat = (self.folder / names[1]).stat()
        self.assertEqual(struct.unpack_from("<2q", records), (stat.st_size, stat.st_mtime_ns))

    def test_search_keeps_the_rows_of_folders_that_are_away(self):
        names = ["a/1.png", "a/mount/2.png", "a/named/3.png", "ab/4.png", "disk/5.png"]
        self.draw(*names)
        (self.folder / "a/link").symlink_to("../disk")
        self.update("a", "ab", embedded=5)
        before = self.rows()
        for name in ("a/mount", "a/named", "ab", "disk"):
            shutil.rmtree(self.folder / name)
        (self.folder / "a/mount").mkdir()
        os.utime(self.folder / "a/mount", (1, 1))  # as a mount point is: older than the index
        self.update("a", "a/named", status=1)
        self.assertRegex(self.said, "(?s)a/link.*a/named.*a/mount.* not mounted")
        self.update("ab", status=1)
        (self.folder / "ab").mkdir()
        self.update("ab", status=1)
        self.assertIn("no images in", self.said)
        self.assertEqual(self.rows(), before)
        self.assertEqual(len(self.search("--like", IMAGE, "--html", "sheet.html")), 5)
        self.assertEqual(self.content("sheet.html").count(b">cannot be read<"), 4)

    def copies(self):
        found = self.search("--duplicates", "--threshold", 1)
        return sorted(os.path.relpath(each["file"], self.folder) for each in found)

    def test_search_gives_a_file_with_several_names_one_row(self):
        self.draw("in/real/a.png", "disk/b.png", "disk/c.png")
        for link, target in (("a.png", "real/a.png"), ("album", "real"), ("out", "../disk")):
            (self.folder / "in" / link).symlink_to(target)
        (self.folder / "in/z.png").symlink_to("../disk/b.png")
        self.update("in", embedded=3)
        (self.folder / "disk/c.png").unlink()
        self.update("in", dropped=1)
        self.check_holds("in/real/a.png", "in/out/b.png")
        self.update("in/out", embedded=1, dropped=1)
        self.update("in")
        self.check_holds("in/real/a.png", "disk/b.png")

    def test_search_follows_a_folder_that_moved_and_left_a_link(self):
        self.draw("in/a.png", "in/b.png")
        self.update("in", embedded=2)
        (self.folder / "in").rename(self.folder / "disk")
        (self.folder / "in").symlink_to("disk")
        (self.folder / "disk/b.png").unlink()
        self.update("in", embedded=1, dropped=2)
        self.check_holds("disk/a.png")

    def test_search_never_takes_a_file_for_its_own_copy(self):
        self.draw("in/a.png")
        os.link(self.folder / "in/a.png", self.folder / "in/b.png")
        self.update("in", embedded=2)
        self.assertEqual(self.copies(), [])
        shutil.copy2(self.folder / "in/a.png", self.folder / "in/c.png")
        self.update("in", embedded=1)
        self.assertIn(self.copies(), (["in/a.png", "in/c.png"], ["in/b.png", "in/c.png"]))
        (self.folder / "in/c.png").unlink()
        (self.folder / "in/c.png").symlink_to("a.png")
        self.assertEqual(self.copies(), [])

    def test_search_counts_missing_files_and_groups_none(self):
        self.draw("old/a.png", "old/b.png")
        self.update("old", embedded=2)
        (self.folder / "old").rename(self.folder / "new")
        self.update("new", embedded=2)
        self.assertEqual(self.copies(), [])
        self.assertIn("missing files: 2 left out", self.said)
        self.search("--like", IMAGE)
        self.assertEqual(self.said, "missing files: 2 of these 4 results\n")

    def test_search_drops_no_row_in_a_run_that_is_refused(self):
        self.draw("in/a.png", "in/b.png")
        self.update("in", embedded=2)
        (self.folder / "in/a.png").rename(self.folder / "in/c.png")
        self.search("in", "--device", "cuda", status=1)
        self.assertEqual(self.rows().keys(), {"in/a.png", "in/b.png"})

    def test_search_drops_a_deleted_image_that_is_named_again(self):
        self.draw("in/a.png")
        self.update("in/a.png", embedded=1)
        (self.folder / "in/a.png").unlink()
        self.update("in/a.png", status=1)  # an empty folder may be a mount point
        (self.folder / "in/notes.txt").touch()
        self.update("in/a.png", dropped=1)
        self.update("in/a.png", status=1)
        self.assertIn("cannot read", self.said)

    def test_search_takes_folder_names_as_typed(self):
        names = ["[2019]/a.png", "[a,b]/b.png", "-x/c.png"]
        self.draw(*names)
        self.refuse("not expected: -x", "-x")
        self.update("[2019]", "--threads", 1, "[a,b]", "--", "-x", embedded=3)
        self.assertEqual(self.rows().keys(), set(names))

    def test_search_knows_a_sharded_model_by_the_shards_that_it_lists(self):
        self.search(IMAGE)
        model = shutil.copytree(MODEL, self.folder / "sharded")
        shard = (model / "model.safetensors").rename(model / "one.safetensors")
        listing = {"weight_map": dict.fromkeys(read_tensors(shard), shard.name)}
        (model / "model.safetensors.index.json").write_text(json.dumps(listing))
        shutil.copy(MODELS / "outputs.safetensors", model)
        self.update(IMAGE, model=model)

    def test_search_goes_on_past_bad_files_and_keeps_odd_names(self):
        names = ['in/<b>&"猫".png', "in/two\nlines.png", os.fsdecode(b"in/caf\xe9.png"), "in/ .png"]
        self.draw(*names)
        (self.folder / "in/cut.png").write_bytes(IMAGE.read_bytes()[:99])
        (self.folder / "in/gone.png").symlink_to("nowhere")
        self.update("in", embedded=4, status=1)
        self.assertRegex(self.said, "(?s)gone.png.*cut.png.* is cut short")
        self.check_holds(*names)
        self.update("in", status=1)
        found = self.search("--like", names[0], "--html", "sheet.html")
        self.assertEqual(found[0]["file"], str(self.folder / names[0]))
        self.assertIn(str(self.folder / names[1]), [each["file"] for each in found])
        page = self.content("sheet.html").decode(errors="replace")
        self.assertEqual(re.findall('src="(.{5})', page), ["data:"] * 5)
        self.assertIn("&#60;b&#62;&#38;&#34;猫", page)
        self.assertNotIn("<b>&", page)

    def test_search_knows_a_model_by_its_content(self):
        self.draw("in/a.png")
        self.update("in", embedded=1)
        before = self.content("index/embeddings.npy")

        def copy_with(name, **settings):
            folder = shutil.copytree(MODEL, self.folder / "copy", dirs_exist_ok=True)
            document = json.loads((folder / name).read_text()) | settings
            (folder / name).write_text(json.dumps(dict(reversed(document.items()))))
            return folder

        self.update("in", model=copy_with("config.json", transformers_version="9"))
        self.refuse("other settings", "in", model=copy_with("config.json", layer_norm_eps=0.1))
        other = copy_with("preprocessor_config.json", image_mean=[0.1] * 3)
        self.refuse("other settings", "--duplicates", model=other)
        weights = copy_with("config.json") / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + struct.pack("<f", 0.125))
        self.refuse("made with another model: copy has other weights", "in", model="copy")
        self.assertEqual(self.content("index/embeddings.npy"), before)

    def start_and_hold(self):
        """Starts a run that cannot end: it has more errors to print than a pipe holds."""
        names = [f"in/a{i}.png" for i in range(2100)] + ["in/c.png"]
        self.draw(*names)
        bad = [self.folder / f"in/b{i}{'x' * 200}.png" for i in range(4000)]
        for file in bad:
            file.touch()
        process = self.start("--model", MODEL, "--index", "index", "in", "--threads", 1)
        while "xxx" not in process.stderr.readline():
            self.assertIsNone(process.poll())
        return process, names, bad

    def test_search_resumes_after_a_kill_and_lets_one_run_write(self):
        process, names, bad = self.start_and_hold()
        self.refuse("another run is writing", "in")
        self.assertEqual(len(self.search("--like", IMAGE)), 10)
        process.kill()
        process.communicate()
        saved = len(self.rows())
        self.assertGreaterEqual(saved, 1024)
        for file in bad:
            file.unlink()
        self.update("in", embedded=len(names) - saved)
        self.check_holds(*names)

    def test_search_saves_its_work_when_interrupted(self):
        process, names, _ = self.start_and_hold()
        process.send_signal(signal.SIGINT)
        self.assertIn("run again to go on", process.stderr.read())
        process.communicate()
        self.assertEqual(process.returncode, 130)
        self.assertEqual(sorted(self.rows()), sorted(names[:-1]))

    def test_search_recovers_from_a_kill_between_any_two_writes(self):
        def arrays_after(*names):
            shutil.rmtree(self.folder / "in", ignore_errors=True)
            self.draw(*names)
            for name in names:
                os.utime(self.folder / name, (1, 1))
            self.search("in")
            return self.content("index/embeddings.npy"), self.content("index/files.npy")

        names = ["in/b.png", "in/c.png"]
        old = arrays_after("in/a.png", "in/b.png")
        longer = arrays_after("in/a.png", *names)
        new = arrays_after(*names)
        for state, (embedded, dropped) in (
            ({"embeddings.npy": old[0] + b"half a row"}, (1, 1)),
            ({"embeddings.npy": longer[0], "files.npy": old[1] + b"half"}, (1, 1)),
            ({"embeddings.next.npy.1-0x1.partial": b"half"}, (1, 1)),
            ({"embeddings.next.npy": new[0]}, (1, 1)),
            ({"embeddings.next.npy": new[0], "files.next.npy": new[1]}, (0, 0)),
            ({"embeddings.npy": new[0], "files.next.npy": new[1]}, (0, 0)),
        ):
            with self.subTest(list(state)):
                for name, content in (
                    {"embeddings.npy": old[0], "files.npy": old[1]} | state
                ).items():
                    (self.index / name).write_bytes(content)
                (best,) = self.search("--like", "in/b.png", "--top", 1)
                self.assertEqual(best["file"], str(self.folder / "in/b.png"))
                self.update("in", embedded=embedded, dropped=dropped)
                self.check_holds(*names)
                self.assertEqual(
                    self.files_in("index"),
                    [".arrays.lock", "embeddings.npy", "files.npy", "index.json"],
                )

    def test_search_waits_while_the_arrays_are_swapped(self):
        self.search(IMAGE)
        files = self.index / "files.npy"
        with (self.index / ".arrays.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            content = files.read_bytes()
            files.write_bytes(b"")
            process = self.start("--model", MODEL, "--index", "index", "--like", IMAGE)
            time.sleep(0.3)  # in which a query that did not wait would fail
            files.write_bytes(content)
        self.assertEqual(process.communicate(), (f" 1.0000  {IMAGE}\n", ""))

    def test_search_names_what_is_wrong(self):
        self.refuse("name a folder to index, or a query")
        self.refuse("there is no index in", "--duplicates")
        self.refuse("excludes", "--duplicates", "--like", IMAGE)
        self.refuse("--text is empty", "--text", "")
        self.refuse("--threshold must be between", "--duplicates", "--threshold", 95)
        self.refuse("does not end in .html", "--duplicates", "--html", "photo.jpg")
        self.refuse("cannot write", IMAGE, "--duplicates", "--html", "absent/sheet.html")
        self.refuse("absent.jpg", IMAGE, "--like", "absent.jpg")
        self.refuse("has no text tower", IMAGE, "--text", "a bee")
        self.refuse("is a PEFT adapter", IMAGE, model=FIXTURES / "adapters/patterns")
        self.assertFalse(self.index.exists())

        self.search(IMAGE)
        for name, damage, cause in (
            ("embeddings.npy", lambda whole: whole[:-1], "is cut short"),
            ("embeddings.npy", lambda whole: whole.replace(b"<f4", b"<f8"), "float32"),
            ("embeddings.npy", lambda whole: whole.replace(b"(1,", b"(0,"), "0 rows for 1 files"),
            ("embeddings.npy", lambda whole: whole[:-4] + b"\xff" * 4, "not of length 1"),
            ("files.npy", lambda whole: whole.replace(b"path", b"name"), "columns"),
            ("files.npy", lambda whole: whole.replace(b"False", b"True "), "row-major"),
            ("index.json", lambda whole: whole[:9], "not from image_search"),
        ):
            whole = self.content(f"index/{name}")
            (self.index / name).write_bytes(damage(whole))
            self.refuse(cause, "--like", IMAGE)
            (self.index / name).write_bytes(whole)
        (self.index / "index.json").unlink()
        self.refuse("it is not an index", IMAGE)


if __name__ == "__main__":
    unittest.main()
