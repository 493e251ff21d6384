"""classify, as a user runs it."""

import ast
import csv
import gzip
import json
import math
import shutil
import subprocess
import unittest
from array import array

from support import IMAGE, MODELS, SAMPLE, ProgramTest, read_tensors, write_png

EXPECTED = read_tensors(MODELS / "outputs.safetensors")
ENCODERS = read_tensors(MODELS / "encoder_outputs.safetensors")
INSECTS = ["--label", "ant", "--label", "honey bee", "--label", "wasp"]


class Tests(ProgramTest):
    program = "classify"

    def answers(self, model, *flags):
        return [
            json.loads(line)
            for line in self.succeed("--model", model, "--json", *flags).splitlines()
        ]

    def check_close(self, actual, expected):
        self.assertEqual(len(actual), len(expected))
        self.assertLess(max(abs(a - b) for a, b in zip(actual, expected, strict=True)), 1e-5)

    def test_classify_prints_what_transformers_computes(self):
        (answer,) = self.answers(MODELS / "vit", "--logits", "--embed", "--top", 2, IMAGE)
        self.check_close(answer["logits"], EXPECTED["vit.output"])
        self.check_close(answer["embedding"], EXPECTED["vit.features"][:8])
        order = sorted(range(3), key=lambda index: -EXPECTED["vit.output"][index])[:2]
        self.assertEqual([entry["index"] for entry in answer["top"]], order)
        first = answer["top"][0]
        self.assertEqual(first["label"], ["ant", "bee", "wasp"][order[0]])
        self.assertIn(
            f"{first['probability']:.2%}  {first['label']}\n",
            self.succeed("--model", MODELS / "vit", IMAGE),
        )
        (larger,) = self.answers(MODELS / "vit", "--logits", "--image-size", "8x20", IMAGE)
        self.assertEqual(list(larger), ["file", "top", "logits"])
        self.assertNotEqual(larger["logits"], answer["logits"])

    def test_classify_runs_an_int8_model_in_int8(self):
        self.needs_precision("int8")
        fixtures = MODELS.parent

        def logits(model, *flags):
            return self.answers(fixtures / model, "--device", "cpu", "--logits", *flags, IMAGE)[0][
                "logits"
            ]

        saved = logits("format_2/int8_model")
        self.assertEqual(saved, logits("format_2/int8_model", "--precision", "int8"))
        self.assertNotEqual(saved, logits("format_2/int8_model", "--precision", "fp32"))
        for ours, exact in zip(saved, logits("format_1/model"), strict=True):
            self.assertAlmostEqual(ours, exact, delta=0.02)

    def test_classify_goes_on_past_a_bad_file_and_keeps_its_rows_in_order(self):
        names = [f'in/{i:02} "ü".png' for i in range(21)]
        for i, name in enumerate(names):
            write_png(self.folder / name, [[12 * i, 0, 99] * 5] * 4)
        (self.folder / names[3]).write_bytes(IMAGE.read_bytes()[:99])
        (self.folder / "in" / "notes.txt").write_text("no image")
        process = self.start(
            "--model",
            MODELS / "dinov2_backbone",
            "--json",
            "--embed",
            "--embed-out",
            "e.npy",
            "in",
            "absent.jpg",
        )
        output, errors = process.communicate()
        self.assertEqual(process.returncode, 1)
        self.assertRegex(errors, r"\Aclassify: .*03 .* is cut short\nclassify: .*absent.jpg.*\n\Z")
        answers = [json.loads(line) for line in output.splitlines()]
        self.assertEqual([answer["file"] for answer in answers], names[:3] + names[4:])
        (alone,) = self.answers(MODELS / "dinov2_backbone", "--embed", names[17])
        self.check_close(alone["embedding"], answers[16]["embedding"])
        npy = self.content("e.npy")
        self.assertEqual(ast.literal_eval(npy[10:128].decode())["shape"], (20, 8))
        self.assertEqual(
            array("f", npy[128:]), array("f", sum((answer["embedding"] for answer in answers), []))
        )

    def test_classify_says_which_file_each_row_is_and_can_normalise(self):
        names = [f"in/{i:03}.png" for i in range(150)] + ["in/two\nlines.png"]
        for i, name in enumerate(names):
            write_png(self.folder / name, [[i, 0, 99] * 5] * 4)
        flags = [MODELS / "vit", "--embed", "--logits", "in"]
        plain = self.answers(*flags, "--threads", 1)
        scaled = self.answers(*flags, "--threads", 3, "--normalize", "--embed-out", "e.v2.npy")
        self.assertEqual([answer["file"] for answer in scaled], names)
        self.assertEqual(
            self.content("e.v2.files.txt").decode().splitlines(),
            [*names[:-1], json.dumps(names[-1])],
        )
        for raw, answer in zip(plain, scaled, strict=True):
            length = math.hypot(*raw["embedding"])
            self.check_close(answer["embedding"], [value / length for value in raw["embedding"]])
            self.check_close(answer["logits"], raw["logits"])
        self.assertEqual(
            array("f", self.content("e.v2.npy")[128:]),
            array("f", sum((answer["embedding"] for answer in scaled), [])),
        )
        self.check_refused("needs --embed", "--model", MODELS / "vit", "--normalize", IMAGE)

    def test_classify_says_which_maps_are_whose_and_replaces_none(self):
        names = ["in/x/img.png", "in/y/img.png", "in/y/img-2.png"]
        for i, name in enumerate(names):
            write_png(self.folder / name, [[80 * i, 0, 99] * 5] * 4)
        flags = [MODELS / "timm_mean", "--attention", "in/maps"]
        first = self.answers(*flags, *names)
        self.assertEqual(
            [(answer["rollout"], answer["heads"]) for answer in first],
            [
                (f"in/maps/{stem}.rollout.png", f"in/maps/{stem}.heads.png")
                for stem in ("img", "img-3", "img-2")
            ],
        )
        maps = {answer["rollout"]: self.content(answer["rollout"]) for answer in first}
        self.assertEqual(len(set(maps.values())), 3)

        second = self.answers(*flags, "in")
        self.assertEqual(sorted(answer["file"] for answer in second), sorted(names))
        self.assertEqual(len(self.files_in("in/maps")), 12)
        self.assertEqual({name: self.content(name) for name in maps}, maps)
        self.assertEqual(len(self.answers(MODELS / "vit", first[0]["heads"])), 1)

    def model_with(self, **settings):
        folder = shutil.copytree(MODELS / "vit", self.folder / "model", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    def test_classify_scores_as_the_problem_type_says(self):
        logits = EXPECTED["vit.output"]
        model = self.model_with(problem_type="multi_label_classification")
        (answer,) = self.answers(model, IMAGE)
        self.check_close(
            [entry["probability"] for entry in answer["top"]],
            sorted((1 / (1 + math.exp(-logit)) for logit in logits), reverse=True),
        )
        model = self.model_with(problem_type="regression")
        (answer,) = self.answers(model, IMAGE)
        self.assertEqual(list(answer), ["file", "values"])
        self.check_close(answer["values"], logits)
        self.assertNotIn("%", self.succeed("--model", model, IMAGE))
        self.check_refused("problem_type", "--model", self.model_with(problem_type="x"), IMAGE)

    def test_classify_scores_labels_as_the_family_does_and_saves_the_classifier(self):
        self.needs_tokenizers()
        for name in ("clip", "siglip"):
            logits = ENCODERS[f"{name}.zero_shot"]
            (answer,) = self.answers(MODELS / name, "--logits", *INSECTS, IMAGE)
            for ours, theirs in zip(answer["logits"], logits, strict=True):
                self.assertAlmostEqual(ours, theirs, delta=1e-4)
            for entry in answer["top"]:
                own = math.exp(logits[entry["index"]])
                total = sum(map(math.exp, logits)) if name == "clip" else 1 + own
                self.assertAlmostEqual(entry["probability"], own / total, delta=1e-4)
                self.assertEqual(entry["label"], INSECTS[1 + 2 * entry["index"]])

            flags = ["--label", "honey bee", "--label", "ant", "--template", "a photo of a {}."]
            whole = ["--label", "a photo of a honey bee.", "--label", "x", "--template", "{}"]
            for given in (flags, whole):
                (other,) = self.answers(MODELS / name, "--logits", *given, IMAGE)
                self.assertAlmostEqual(other["logits"][0], logits[1], delta=1e-4)

            self.assertEqual(self.succeed("--model", MODELS / name, *INSECTS, "--save", name), "")
            self.assertEqual(self.answers(name, "--logits", IMAGE), [answer])
            self.check_refused("already holds", "--model", MODELS / name, *INSECTS, "--save", name)

    def test_classify_saves_exact_weights_whatever_it_computes_in(self):
        self.needs_tokenizers()
        self.needs_precision("int8")
        self.answers(MODELS / "clip", *INSECTS, "--save", "exact")
        flags = ["--precision", "int8", "--logits", IMAGE]
        rounded = self.answers(MODELS / "clip", *INSECTS, "--save", "also", *flags)
        self.assertEqual(rounded, self.answers("exact", *flags))
        self.assertEqual(*(self.content(f"{name}/model.safetensors") for name in ("exact", "also")))

    def test_classify_reads_labels_as_people_save_them(self):
        self.needs_tokenizers()
        labels = ["ant", "crème, brûlée", "猫 🐈"]
        flags = [MODELS / "siglip", "--logits", IMAGE]
        expected = self.answers(*flags, *(word for each in labels for word in ("--label", each)))
        untidy = "\ufeff\r\n ant\t\r\n\r\ncrème, brûlée\u00a0\r\nant\r\n猫 🐈\r\n \r\n"
        for content in (
            "\n".join(labels).encode(),
            "\r".join(labels).encode(),
            *(untidy.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be")),
        ):
            (self.folder / "labels.txt").write_bytes(content)
            self.assertEqual(self.answers(*flags, "--labels", "labels.txt"), expected)

    def test_classify_reads_labels_from_a_pipe(self):
        self.needs_tokenizers()
        flags = ["--model", MODELS / "clip", IMAGE]
        process = self.start(*flags, "--labels", "/dev/stdin", stdin=subprocess.PIPE)
        expected = self.succeed(*flags, *INSECTS)
        self.assertEqual(process.communicate("ant\nhoney bee\nwasp\n"), (expected, ""))

    def test_classify_takes_brackets_as_typed(self):
        self.needs_tokenizers()
        write_png(self.folder / "[2019]" / "a.png", [[1, 2, 3]])
        (answer,) = self.answers(MODELS / "clip", "--label", "[a,b]", "--label", "[c]", "[2019]")
        self.assertEqual(answer["file"], "[2019]/a.png")
        self.assertEqual({entry["label"] for entry in answer["top"]}, {"[a,b]", "[c]"})
        self.check_refused("not expected: --lable", "--model", MODELS / "clip", "--lable", IMAGE)

    def test_classify_saves_nothing_if_it_cannot_merge_tokens(self):
        self.needs_tokenizers()
        flags = ["--model", MODELS / "clip", *INSECTS, "--save", "out", IMAGE]
        self.check_refused("set_token_merging", *flags, "--merge-tokens", 5)
        self.assertFalse((self.folder / "out").exists())

    def test_classify_names_what_is_wrong_with_labels(self):
        model = ["--model", MODELS / "siglip", IMAGE]
        for content, cause in (
            ("ant\r\n\r\ncrème".encode("cp1252"), "line 3 is not UTF-8"),
            ("ant".encode("utf-16-le"), "line 1 is not UTF-8"),
            (b"\xff\xfea\0\0\xd8b\0", "not valid UTF-16"),
            (b"\xff\xfea\0b", "cut short"),
            (b"\n \n", "has no labels"),
        ):
            (self.folder / "labels.txt").write_bytes(content)
            self.check_refused(cause, *model, "--labels", "labels.txt")
        self.check_refused("absent.txt", *model, "--labels", "absent.txt")
        self.check_refused("excludes", *model, "--labels", "labels.txt", *INSECTS)
        self.check_refused("has no {}", *model, *INSECTS, "--template", "a photo")
        self.check_refused("--save needs --labels", *model, "--save", "out")
        self.check_refused("has no text tower", "--model", MODELS / "vit", *INSECTS, IMAGE)

    def test_classify_does_not_guess_the_preprocessing(self):
        (self.model_with() / "preprocessor_config.json").unlink()
        self.check_refused("put its preprocessor_config.json", "--model", "model", IMAGE, IMAGE)

    def test_classify_reports_a_subfolder_that_it_cannot_read_and_goes_on(self):
        write_png(self.folder / "in" / "z" / "good.png", [[1, 2, 3]])
        (self.folder / "in" / "away").symlink_to("unmounted")
        process = self.start("--model", MODELS / "vit", "in")
        output, errors = process.communicate()
        self.assertEqual(process.returncode, 1)
        self.assertIn("good.png", output)
        self.assertRegex(errors, r"\Aclassify: cannot read .*away.*\n\Z")

    def test_classify_names_what_is_wrong(self):
        self.check_refused("has no head", "--model", MODELS / "dinov2_backbone", IMAGE)
        self.check_refused(
            "not divisible by patch_size 4", "--model", MODELS / "vit", "--image-size", 10, IMAGE
        )
        self.check_refused(
            "does not end in .npy", "--model", MODELS / "vit", "--embed-out", "photo.jpg", IMAGE
        )
        self.check_refused("no images in", "--model", MODELS / "vit", ".")
        self.check_refused("there is no folder", "--model", "../absent", IMAGE)

    def test_classify_reads_dark_digits_off_centre_on_paper(self):
        self.needs_full_speed()
        self.succeed("--epochs", 12, "--out", "digits", program="mnist_train")
        images = gzip.decompress((SAMPLE / "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
        labels = gzip.decompress((SAMPLE / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:108]
        for i in range(100):
            rows = [[235] * 3 * 150 for _ in range(120)]
            for y in range(84):
                ink = [235 - images[784 * i + y // 3 * 28 + x // 9] * 3 // 4 for x in range(3 * 84)]
                rows[y + i % 30][3 * (i % 60) : 3 * (i % 60 + 84)] = ink
            write_png(self.folder / "paper" / f"{i:02}.png", rows)
        read = [answer["top"][0]["label"] for answer in self.answers("digits", "paper")]
        self.assertGreaterEqual(sum(a == str(b) for a, b in zip(read, labels, strict=True)), 90)

    def test_classify_knows_imagenet_photos_with_a_hub_model(self):
        self.needs_full_speed()
        self.needs_the_hub()
        photos = self.public_data("photos")
        output, errors = self.start(
            "--model", "google/vit-base-patch16-224", "--json", photos
        ).communicate()
        with (photos / "labels.csv").open() as file:
            classes = {
                str(photos / row["file"]): int(row["imagenet_class"])
                for row in csv.DictReader(file)
            }
        answers = [json.loads(line) for line in output.splitlines()]
        self.assertEqual(len(answers), 100, errors)
        self.assertGreaterEqual(
            sum(answer["top"][0]["index"] == classes[answer["file"]] for answer in answers), 80
        )


if __name__ == "__main__":
    unittest.main()
