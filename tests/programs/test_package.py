"""vit from outside the checkout. `make test` runs `Tests`, and `make test-package` all."""

import json
import os
import re
import shutil
import subprocess
import unittest
from pathlib import Path

from support import BUILD, IMAGE, MODELS, SAMPLE, TUTORIAL, ProgramTest

ROOT = Path(__file__).resolve().parents[2]
JOBS = str(os.cpu_count())
WITHOUT_AVX = ["qemu-x86_64", "-cpu", "Nehalem"]
ONLY_AVX2 = ["qemu-x86_64", "-cpu", "Haswell"]


class PackageTest(ProgramTest):
    def shell(self, *command, **options):
        result = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            capture_output=True,
            text=True,
            check=False,
            **options,
        )
        self.assertEqual(result.returncode, 0, result.stdout[-3000:] + result.stderr[-3000:])
        return result.stdout

    def build_project(self, targets, *settings):
        shutil.copytree(ROOT / "tests" / "package", self.folder / "project")
        self.shell(
            "cmake", "-S", "project", "-B", "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *settings
        )
        self.shell("cmake", "--build", "build", "--parallel", JOBS, "--target", *targets)

    def check_trains(self, program):
        """Returns the instruction set that it names."""
        device, accuracy = self.shell(self.folder / program, SAMPLE).splitlines()
        self.assertGreater(float(accuracy), 0.85)
        return device

    def check_installation(self, prefix):
        for file in prefix.rglob("*.cmake"):
            self.assertNotIn(str(ROOT), file.read_text(), file)
        self.assertNotIn(str(ROOT), self.shell("ldd", prefix / "bin" / "mnist_train"))
        (self.folder / "link").symlink_to(prefix / "bin" / "mnist_train")
        self.assertIn("4,000 for training", self.shell(self.folder / "link", *TUTORIAL))


class Tests(PackageTest):
    def test_an_unknown_instruction_set_is_refused(self):
        self.check_refused(
            "is 'avx3', and must be one of baseline, ", env=os.environ | {"VIT_CPU": "avx3"}
        )

    def test_a_cap_on_the_instruction_set_is_obeyed_or_refused(self):
        capped = os.environ | {"VIT_CPU": "baseline"}
        output, errors = self.start(*TUTORIAL, env=capped).communicate()
        self.assertRegex(output + errors, r"cpu \((SSE|NEON)\)|is baseline, but this build is for")

    def test_an_installation_works_after_it_is_moved(self):
        if BUILD != ROOT / "build":
            self.skipTest("the other project is built as the default preset is")
        self.shell("cmake", "--install", BUILD, "--prefix", "first")
        prefix = (self.folder / "first").rename(self.folder / "moved here")
        self.check_installation(prefix)
        with_nccl = ["with_nccl"] if os.environ.get("VIT_WITH_NCCL") else []
        self.build_project(
            ["with_compiled", *with_nccl],
            f"-DCMAKE_PREFIX_PATH={prefix}",
            "-DPARTS=" + "cuda;mpi;nccl" * len(with_nccl),
        )
        for program in ["with_compiled", *with_nccl]:
            self.check_trains(f"build/{program}")


class SlowTests(PackageTest):
    def unpack(self):
        (archive,) = (ROOT / "build" / "package").glob("vit-*.tar.gz")
        shutil.unpack_archive(archive, self.folder)
        return (self.folder / archive.name.removesuffix(".tar.gz")).rename(self.folder / "vit")

    def test_find_package_on_the_unpacked_package(self):
        prefix = self.unpack()
        self.check_installation(prefix)
        self.build_project(
            ["with_compiled", "with_vit", "classifier"], f"-DCMAKE_PREFIX_PATH={prefix}"
        )
        self.assertEqual(self.check_trains("build/with_compiled"), self.native_device())
        self.assertEqual(self.check_trains("build/with_vit"), "cpu (AVX2)")
        self.assertTrue(any((prefix / "share/doc/vit/licences/eigen").iterdir()))
        self.shell("strip", "build/classifier")
        self.assertLess((self.folder / "build/classifier").stat().st_size, 3e6)
        needed = re.findall(r"NEEDED +lib([^.]+)", self.shell("objdump", "-p", "build/classifier"))
        listed = {"c", "m", "stdc++", "gcc_s", "z", "jpeg", "webp", "webpdemux", "tiff"}
        self.assertLessEqual(set(needed), listed)
        label = self.shell("build/classifier", MODELS / "vit", IMAGE).strip()
        self.assertEqual(
            self.shell(*WITHOUT_AVX, "build/classifier", MODELS / "vit", IMAGE).strip(), label
        )
        self.assertIn(
            label,
            self.shell(prefix / "bin/classify", "--top", 1, "--model", MODELS / "vit", IMAGE),
        )

    def native_device(self):
        return re.search(r"device +(cpu \(.*?\))", self.succeed(*TUTORIAL))[1]

    def check_fails(self, cause, *command):
        result = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, check=False
        )
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertRegex(result.stderr, cause)

    def test_the_package_runs_on_older_cpus(self):
        """qemu stops a program at an instruction that its CPU lacks."""
        programs = self.unpack() / "bin"
        classify = [programs / "classify", "--json", "--logits", "--model", MODELS / "vit", IMAGE]
        for cpu, cap, name, precisions, absent in [
            (WITHOUT_AVX, "baseline", "SSE", ["fp32"], "int8"),
            (ONLY_AVX2, "avx2", "AVX2", ["fp32", "int8"], "bf16"),
        ]:
            for precision in precisions:
                command = [*classify, "--precision", precision]
                capped = self.shell(*command, env=os.environ | {"VIT_CPU": cap})
                self.assertEqual(self.shell(*cpu, *command), capped)
            self.check_fails(f"cannot compute in {absent}", *cpu, *classify, "--precision", absent)
            self.assertIn(f"cpu ({name})", self.shell(*cpu, programs / "mnist_train", *TUTORIAL))

    def test_a_native_build_refuses_an_older_cpu(self):
        cause = "needs AVX.*, which this CPU lacks"
        programs = BUILD / "examples"
        self.check_fails(cause, *WITHOUT_AVX, programs / "mnist_train")
        self.check_fails(
            cause, *WITHOUT_AVX, programs / "classify", "--model", MODELS / "vit", IMAGE
        )

    def test_the_bare_compiler_line_of_the_docs(self):
        self.unpack()
        shutil.copy(ROOT / "tests/package/train.cpp", self.folder / "main.cpp")
        line = re.search(r"^g\+\+ [^`]*", (ROOT / "docs/building.md").read_text(), re.MULTILINE)[0]
        self.shell("sh", "-c", line)
        self.check_trains("main")

    def test_fetch_content_from_a_git_url(self):
        """Of the working tree's tracked files, committed or not."""
        for name in self.shell("git", "-C", ROOT, "ls-files").splitlines():
            (self.folder / "vit" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.folder / "vit" / name)
        git = ["git", "-C", "vit", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "All"]):
            self.shell(*git, *command)
        with_cuda = ["with_cuda"] if shutil.which("nvcc") else []
        settings = [
            f"-DREPOSITORY={(self.folder / 'vit').as_uri()}",
            "-DCMAKE_CUDA_ARCHITECTURES=80-real",
        ]
        self.build_project(["all", "with_compiled", *with_cuda], *settings)
        native = self.native_device()
        for program in ["with_compiled", *with_cuda]:
            self.assertEqual(self.check_trains(f"build/{program}"), native)

        commands = json.loads(self.content("build/compile_commands.json"))
        for entry in commands:
            self.assertNotRegex(entry["file"], "/(tests|examples|bench)/")
            ours = "vit-src" in entry["file"]
            self.assertEqual(" -O3" in entry["command"], ours or "with_vit" in entry["command"])
        fetched = {
            path.name.split("-")[0] for path in self.folder.glob("build/_deps/vit-build/deps/*-*")
        }
        self.assertLessEqual(fetched, {"eigen", "nlohmann_json", "stb"})


if __name__ == "__main__":
    unittest.main()
