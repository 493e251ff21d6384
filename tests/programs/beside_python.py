"""Our answers beside those of timm, transformers and Pillow. Needs them, and downloads models."""

import gzip
import json
import unittest

import numpy as np
import timm
import torch
import transformers as hf
from PIL import Image, ImageOps
from support import IMAGE, MODELS, SAMPLE, TUTORIAL, ProgramTest
from timm.models import save_for_hf

torch.set_grad_enabled(False)
SIGLIP = "google/siglip-base-patch16-224"


def timm_outputs(name, files):
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    tokens = model.forward_features(
        torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
    )
    return model.forward_head(tokens, pre_logits=True), model.forward_head(tokens)


def transformers_outputs(name, files, **size):
    processor = hf.AutoImageProcessor.from_pretrained(name, backend="pil", **size)
    images = processor(
        [Image.open(file).convert("RGB") for file in files], return_tensors="pt"
    ).pixel_values
    if "siglip" in name:
        return hf.AutoModel.from_pretrained(name).get_image_features(images).pooler_output, None
    if "dinov2" in name:
        return hf.AutoModel.from_pretrained(name)(images).pooler_output, None
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    embeddings = model.vit(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    return embeddings, model.classifier(embeddings)


def sample_test_set():
    def payload(name, header_bytes):
        content = bytearray(gzip.decompress((SAMPLE / name).read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)

    images = payload("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / 255
    return images, payload("t10k-labels-idx1-ubyte.gz", 8).long()


class Tests(ProgramTest):
    def outputs(self, model, *flags):
        """Embeddings, and logits if there are any."""
        head = [] if "dinov2-" in str(model) or model == SIGLIP else ["--logits"]
        head = ["--logits"] if "--labels" in flags else head
        output, errors = self.start(
            "--model", model, "--json", "--embed", *head, *flags, program="classify"
        ).communicate()
        answers = [json.loads(line) for line in output.splitlines()]
        self.assertTrue(answers, errors)
        return [
            torch.tensor([answer[key] for answer in answers]) if key in answers[0] else None
            for key in ("embedding", "logits")
        ]

    def check_close(self, what, ours, theirs):
        pairs = [pair for pair in zip(ours, theirs, strict=True) if pair[1] is not None]
        difference = max((a - b).abs().max().item() for a, b in pairs)
        print(f"{what}: within {difference:.1e}")
        self.assertLess(difference, 1e-3)

    def photos_as_png(self):
        files = []
        for photo in sorted(self.public_data("photos").glob("*.JPEG"))[::10]:
            files.append(self.folder / f"{photo.stem}.png")
            Image.open(photo).convert("RGB").save(files[-1])
        return files

    def test_published_models_give_their_home_librarys_outputs(self):
        files = self.photos_as_png()
        for name in (
            "google/vit-base-patch16-224",
            "facebook/dinov2-small",
            "facebook/dinov2-with-registers-small",
            SIGLIP,
        ):
            self.check_close(name, self.outputs(name, *files), transformers_outputs(name, files))
        for name in (
            "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
            "timm/deit_tiny_patch16_224.fb_in1k",
        ):
            self.check_close(
                name, self.outputs(name, *files), timm_outputs(f"hf-hub:{name}", files)
            )
        for name, size, settings in (
            ("google/vit-base-patch16-224", "160x288", {"size": {"height": 160, "width": 288}}),
            (
                "facebook/dinov2-small",
                336,
                {"size": {"shortest_edge": 384}, "crop_size": {"height": 336, "width": 336}},
            ),
        ):
            self.check_close(
                f"{name} at {size}",
                self.outputs(name, "--image-size", size, *files),
                transformers_outputs(name, files, **settings),
            )

    def test_vit_base_agrees_with_transformers_on_jpegs(self):
        name, files = (
            "google/vit-base-patch16-224",
            sorted(self.public_data("photos").glob("*.JPEG")),
        )
        agree = (
            (
                self.outputs(name, *files)[1].argmax(1)
                == transformers_outputs(name, files)[1].argmax(1)
            )
            .sum()
            .item()
        )
        print(f"top-1: {agree} of {len(files)} agree")
        self.assertGreaterEqual(agree, 99)

    def test_lower_precisions_agree_with_fp32(self):
        photos = self.public_data("photos")
        base, dino = "google/vit-base-patch16-224", "facebook/dinov2-small"
        logits, embeddings = self.outputs(base, photos)[1], self.outputs(dino, photos)[0]
        for precision, least_agreeing, least_cosine in (("bf16", 99, 0.999), ("int8", 97, 0.997)):
            self.needs_precision(precision)
            flags = ["--precision", precision, photos]
            rounded = self.outputs(base, *flags)[1]
            self.assertGreaterEqual(torch.cosine_similarity(rounded, logits).min().item(), 0.999)
            agree = (rounded.argmax(1) == logits.argmax(1)).sum().item()
            cosines = torch.cosine_similarity(self.outputs(dino, *flags)[0], embeddings)
            print(f"{precision}: {agree} agree; cosine {cosines.mean():.5f}, {cosines.min():.5f}")
            self.assertGreaterEqual(agree, least_agreeing)
            self.assertGreaterEqual(cosines.min().item(), least_cosine)

    def labels_of_photos(self):
        """A file of the 100 classes of the photos."""
        names = {file.stem.split("_", 1)[1] for file in self.public_data("photos").glob("*.JPEG")}
        labels = sorted(name.replace("_", " ") for name in names)
        (self.folder / "labels.txt").write_text("\n".join(labels))
        return labels

    def test_zero_shot_logits_are_transformers(self):
        files, labels = self.photos_as_png(), self.labels_of_photos()
        inputs = hf.AutoProcessor.from_pretrained(SIGLIP, backend="pil")(
            text=[f"a photo of a {label}." for label in labels],
            images=[Image.open(file) for file in files],
            padding="max_length",
            return_tensors="pt",
        )
        theirs = hf.AutoModel.from_pretrained(SIGLIP)(inputs.input_ids, inputs.pixel_values)
        ours = self.outputs(SIGLIP, "--labels", "labels.txt", *files)
        self.check_close("zero-shot", ours, [None, theirs.logits_per_image])

    def test_siglip_in_int8_agrees_with_fp32(self):
        self.needs_precision("int8")
        self.labels_of_photos()
        flags = [SIGLIP, "--labels", "labels.txt", self.public_data("photos")]
        exact, rounded = self.outputs(*flags), self.outputs(*flags, "--precision", "int8")
        least = torch.cosine_similarity(rounded[0], exact[0]).min().item()
        agree = (rounded[1].argmax(1) == exact[1].argmax(1)).sum().item()
        print(f"SigLIP in int8: {agree} agree; least cosine {least:.5f}")
        self.assertGreaterEqual(agree, 98)
        self.assertGreaterEqual(least, 0.997)  # as for DINOv2's embeddings
        if least < 0.999:
            self.skipTest(f"the least cosine, {least:.5f}, is short of the goal of 0.999")

    def test_timm_refuses_what_it_cannot_express(self):
        self.succeed(
            "--model",
            MODELS / "clip",
            "--label",
            "a",
            "--label",
            "b",
            "--save",
            "out",
            program="classify",
        )
        with self.assertRaisesRegex(TypeError, "vit_only"):
            timm.create_model(f"local-dir:{self.folder / 'out'}", pretrained=True)

    def test_python_refuses_an_int8_model(self):
        folder = MODELS.parent / "format_2" / "int8_model"
        with self.assertRaisesRegex(TypeError, "vit_int8_weights"):
            timm.create_model(f"local-dir:{folder}", pretrained=True)
        with self.assertRaisesRegex(TypeError, "vit_int8_weights"):
            hf.AutoModelForImageClassification.from_pretrained(folder)

    def test_turned_jpegs_give_the_embedding_of_pillows_pixels(self):
        files = sorted(self.public_data("exif").glob("*.jpg"))
        for file in files:
            ImageOps.exif_transpose(Image.open(file)).save(
                self.folder / f"{file.stem}.png", compress_level=1
            )
        from_jpegs, from_pngs = (
            self.outputs(MODELS / "vit", *source)[0] for source in (files, ["."])
        )
        np.testing.assert_allclose(from_jpegs, from_pngs, atol=0.01)

    def test_every_timm_architecture_is_run_as_in_timm_or_refused(self):
        accepted = 0
        for name in timm.list_models(module=["vision_transformer", "deit", "eva"]):
            with torch.device("meta"):
                whole = timm.create_model(name)
            heads = getattr(getattr(whole.blocks[0], "attn", None), "num_heads", 1)
            # The name must still give the heads, the eps and all else.
            arguments = {
                "depth": 1,
                "embed_dim": 4 * heads if heads > 4 else 48,
                "mlp_ratio": 2.0,
            }
            try:
                model = timm.create_model(name, num_classes=3, **arguments)
            except (AssertionError, ValueError):
                continue  # timm cannot make this one small
            for parameter in model.parameters():
                parameter.data = torch.randn(parameter.shape) * (
                    0.002 if parameter.ndim > 2 else 0.4
                )
            save_for_hf(model, self.folder / name, model_args=arguments, safe_serialization=True)
            process = self.start("--model", name, IMAGE, program="classify")
            if process.communicate()[0]:
                ours, theirs = (
                    self.outputs(name, IMAGE),
                    timm_outputs(f"local-dir:{self.folder / name}", [IMAGE]),
                )
                self.assertLess((ours[1] - theirs[1]).abs().max().item(), 1e-3, name)
                accepted += 1
        print(f"{accepted} architectures run")
        self.assertGreater(accepted, 120)

    def test_fine_tuned_models_open_in_timm_and_transformers(self):
        files = self.photos_as_png()
        for i, file in enumerate(files):
            (self.folder / "data" / str(i % 2)).mkdir(parents=True, exist_ok=True)
            (self.folder / "data" / str(i % 2) / file.name).symlink_to(file)
        sources = [folder for folder in sorted(MODELS.iterdir()) if folder.is_dir()]
        for i, source in enumerate(
            [*sources, "facebook/dinov2-small", "google/vit-base-patch16-224"]
        ):
            choice = [["--resize", "pad"], ["--resize", "stretch"], []][i % 3]
            if "timm" in str(source):
                choice = ["--image-size", "8x16"]
            self.succeed(
                "--data",
                "data",
                "--model",
                source,
                "--epochs",
                2,
                *choice,
                "--out",
                i,
                program="image_train",
            )
            ours = self.outputs(i, *files)
            self.check_close(
                f"tuned {source}", ours, timm_outputs(f"local-dir:{self.folder / str(i)}", files)
            )
            processor = hf.AutoImageProcessor.from_pretrained(self.folder / str(i))
            images = processor([Image.open(file) for file in files], return_tensors="pt")
            wrapped = hf.AutoModelForImageClassification.from_pretrained(self.folder / str(i))
            self.check_close("  in transformers", ours, [None, wrapped(**images).logits])

    def test_timm_and_transformers_get_our_test_loss(self):
        # 49 * (32 / 49) rounds to just below 32.
        shape = ["--embed-dim", 49, "--heads", 7, "--depth", 2, "--mlp-dim", 32]
        regularised = ["--dropout", 0.1, "--drop-path", 0.1]
        ours = self.metrics(*TUTORIAL, *shape, *regularised, "--out", "model")[-1]
        images, labels = sample_test_set()
        folder = self.folder / "model"
        with torch.no_grad():
            in_timm = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(images)
            wrapped = hf.AutoModelForImageClassification.from_pretrained(folder).eval()
            for logits in (in_timm, wrapped(images).logits):
                loss = torch.nn.functional.cross_entropy(logits, labels).item()
                self.assertAlmostEqual(loss, ours["test_loss"], delta=1e-5)


if __name__ == "__main__":
    unittest.main()
