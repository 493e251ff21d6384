"""Data-parallel training, with real MPI processes on this machine."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import unittest
from pathlib import Path

ALL_CARDS = os.environ.get("CUDA_VISIBLE_DEVICES")  # before support hides them

from support import BUILD, MODELS, SAMPLE, TUTORIAL, ProgramTest, read_tensors, write_png  # noqa: E402

MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # which containers often forbid
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "ASAN_OPTIONS": "detect_leaks=0",  # Open MPI keeps what it allocates
}
USERS_PROGRAM = BUILD / "tests" / "ranks_program"
MNIST = [BUILD / "examples" / "mnist_train", *TUTORIAL, "--threads", 1, "--out", "run"]
DISTRIBUTED = [*MNIST, "--distributed"]


class Tests(ProgramTest):
    def setUp(self):
        super().setUp()
        if not USERS_PROGRAM.exists():
            self.skipTest("this build has no MPI")

    def launch(self, *commands, **settings):
        """One rank for each command."""
        line = ["mpirun", "--oversubscribe", "--bind-to", "none"]
        for command in commands:
            line += ["-n", "1", *map(str, command), ":"]
        environment = {
            k: v for k, v in (os.environ | MPI_SETTINGS | settings).items() if v is not None
        }
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        job = subprocess.Popen(line[:-1], cwd=self.folder, env=environment, text=True, **pipes)
        self.addCleanup(job.terminate)
        return job

    def finish(self, *commands, **settings):
        job = self.launch(*commands, **settings)
        output, errors = job.communicate(timeout=300)
        self.assertEqual(job.returncode, 0, errors)
        self.assertNotIn("caught", errors)
        return output

    def errors_of(self, job, prefix="mnist_train: "):
        """The job must fail. Returns what the ranks said, without what mpirun adds."""
        _, errors = job.communicate(timeout=120)
        self.assertNotEqual(job.returncode, 0)
        return [
            line.removeprefix(prefix) for line in errors.splitlines() if line.startswith(prefix)
        ]

    def users_run(self, ranks, *arguments, before=lambda rank: [], **settings):
        self.finish(*([*before(r), USERS_PROGRAM, *arguments] for r in range(ranks)), **settings)
        results = [json.loads(self.content(f"rank-{rank}.json")) for rank in range(ranks)]
        for rank in range(1, ranks):
            self.assertTrue(
                self.content(f"rank-{rank}.safetensors") == self.content("rank-0.safetensors")
            )
            self.assertEqual(results[rank] | {"threads": 0}, results[0] | {"threads": 0})
        self.assertEqual(results[0]["tested"], [] if "own-task" in arguments else [3, 2, 2, 2, 2])
        self.assertEqual(results[0]["graph_unsupported_reason"], "")
        return results[0]

    def check_same_run(self, result, alone, tolerance=1e-4):
        for key in ("losses", "logits"):
            scale = max(map(abs, alone[key]))
            error = max(abs(a - b) for a, b in zip(result[key], alone[key], strict=True))
            self.assertLess(error, tolerance * scale, key)

    def test_one_two_and_three_ranks_train_the_same_model(self):
        alone = self.users_run(1, "cpu", "fp32", 4, 1)
        self.assertLess(alone["losses"][-1], alone["losses"][1] - 0.01)
        self.check_same_run(self.users_run(2, "cpu", "fp32", 4, 1, "starts-mpi"), alone)
        over_the_network = {"OMPI_MCA_btl": "self,tcp"}
        result = self.users_run(3, "cpu", "fp32", 4, 1, "streams", **over_the_network)
        self.check_same_run(result, alone)

    def test_ranks_with_threads_train_the_same_model(self):
        self.needs_full_speed()
        alone = self.users_run(1, "cpu", "fp32", 16, 1)
        self.check_same_run(self.users_run(2, "cpu", "fp32", 16, 2, "unequal"), alone)

    def test_a_model_of_your_own_trains_on_more_ranks_than_samples(self):
        alone = self.users_run(1, "cpu", "fp32", 1, 1, "own-model")
        self.check_same_run(self.users_run(3, "cpu", "fp32", 1, 1, "own-model"), alone)

    def test_a_task_of_your_own_trains_on_ranks(self):
        alone = self.users_run(1, "cpu", "fp32", 4, 1, "own-task")
        self.assertAlmostEqual(alone["losses"][3], 20 / 11, 4)  # the test labels' mean
        self.check_same_run(self.users_run(3, "cpu", "fp32", 4, 1, "own-task"), alone)

    def test_gpus_train_the_same_model_over_nccl(self):
        listed = shutil.which("nvidia-smi") and subprocess.getoutput("nvidia-smi -L")
        gpus = len(re.findall("^GPU ", listed or "", re.MULTILINE))
        if gpus == 0 or not os.environ.get("VIT_WITH_NCCL"):
            self.skipTest("needs a GPU and NCCL")

        def as_another_machine(rank):
            """NCCL lets ranks share the only GPU if it takes them for different machines."""
            return ["env", f"NCCL_HOSTID=machine-{rank}"] if gpus == 1 else []

        settings = {"before": as_another_machine, "CUDA_VISIBLE_DEVICES": ALL_CARDS}
        on_the_cpu = self.users_run(1, "cpu", "fp32", 4, 1)
        for ranks in (1, min(max(gpus, 2), 8)):
            self.check_same_run(self.users_run(ranks, "cuda", "fp32", 4, 1, **settings), on_the_cpu)
        # A hundred roundings to bf16, each of up to 2^-8.
        self.check_same_run(
            self.users_run(2, "cuda", "bf16", 4, 1, **settings), on_the_cpu, 10 / 256
        )

    def test_ranks_share_the_cores(self):
        threads = self.users_run(1, "cpu", "fp32", 1, 0, "own-model")["threads"]
        shared = self.users_run(2, "cpu", "fp32", 1, 0, "own-model")["threads"]
        self.assertEqual(shared, max(threads // 2, 1))

    def test_rank_0_alone_prints_and_saves(self):
        elsewhere = [*DISTRIBUTED[:-2], "other", "--distributed", "--metrics", "other.jsonl"]
        output = self.finish([*DISTRIBUTED, "--metrics", "m.jsonl"], elsewhere, elsewhere)
        self.assertEqual(len(output.splitlines()), len(set(output.splitlines())))
        self.assertIn("1 thread on each of 3 ranks", output)
        self.assertNotIn("\x1b", output)
        self.assertEqual(self.files_in("."), ["m.jsonl", "run"])
        ranks = json.loads(self.content("m.jsonl").splitlines()[0])
        alone = self.metrics(*TUTORIAL)[0]
        for key in ("train_loss", "test_loss"):
            self.assertAlmostEqual(ranks[key], alone[key], delta=1e-4)

    def rank_processes(self, job):
        children = Path(f"/proc/{job.pid}/task").glob("*/children")
        return sorted(int(pid) for file in children for pid in file.read_text().split())

    def start_long_run(self, command):
        job = self.launch(command, command)
        while not (self.folder / "run" / "checkpoint.safetensors").exists():
            self.assertIsNone(job.poll())
            time.sleep(0.01)
        return job

    def test_a_run_survives_a_dead_rank_and_a_stop_and_resumes_on_any_ranks(self):
        flags = ["--epochs", 24, "--lr", 2e-5, "--eps", 1e-4, "--resume"]
        command = [*DISTRIBUTED, *flags]
        job = self.start_long_run(command)
        os.kill(self.rank_processes(job)[1], signal.SIGKILL)
        self.assertEqual(self.errors_of(job), [])
        self.assertNotIn("model.safetensors", self.files_in("run"))

        job = self.launch(command, command, command)
        self.assertTrue(any(line.startswith("resuming after") for line in job.stdout))
        os.kill(self.rank_processes(job)[2], signal.SIGTERM)
        self.assertIn("stopped in epoch", job.stdout.read())
        self.assertEqual(self.errors_of(job), [])

        self.assertIn("resuming after", self.succeed(*MNIST[1:], *flags))
        self.succeed(*TUTORIAL, *flags, "--out", "unbroken")
        resumed, unbroken = (
            read_tensors(self.folder / n / "model.safetensors") for n in ("run", "unbroken")
        )
        for name, values in unbroken.items():
            error = max(abs(a - b) for a, b in zip(values, resumed[name], strict=True))
            self.assertLess(error, 1e-4, name)

    def test_a_rank_that_fails_alone_ends_the_job(self):
        job = self.launch(DISTRIBUTED, [*DISTRIBUTED, "--data", "nowhere"])
        (error,) = self.errors_of(job)
        self.assertRegex(error, "^rank 1: .*nowhere")
        for word, error in (("breaks", "the disk is gone"), ("no-data", "there is no data")):
            for start in ("-", "starts-mpi"):
                job = self.launch(*2 * [[USERS_PROGRAM, "cpu", "fp32", 4, 1, word, start]])
                self.assertIn(error, self.errors_of(job, "caught: "))

    def test_an_error_of_all_ranks_is_printed_once(self):
        for flags, cause in ((["--heads", 5], "not divisible"), (["--lr", 1e30], "is not finite")):
            (error,) = self.errors_of(self.launch(*3 * [[*DISTRIBUTED, *flags]]))
            self.assertIn(cause, error)
            self.assertNotIn("rank", error)

    def test_ranks_that_disagree_say_what_differs(self):
        for flags, difference in (
            (["--depth", 2], "the model: depth is 1 on rank 0 and 2 on rank 2"),
            (["--seed", 7], "the recipe: seed is 0 on rank 0 and 7 on rank 2"),
            (["--hold-out", 10], "samples is 4000 on rank 0 and 3990 on rank 2"),
            (["--rotate", 9], "the training set: rank 2 has other pixels"),
        ):
            other = [*DISTRIBUTED, "--data", SAMPLE, *flags]
            (error,) = self.errors_of(self.launch(DISTRIBUTED, DISTRIBUTED, other))
            self.assertIn(difference, error)
            self.assertEqual(self.files_in("."), [])
        job = self.launch(*2 * [[USERS_PROGRAM, "cpu", "fp32", 4, 1, "own-model", "other-layers"]])
        self.assertIn("rank 1 has other outputs", self.errors_of(job, "caught: ")[0])

    def test_two_jobs_or_ranks_without_the_flag_cannot_share_a_folder(self):
        flags = ["--epochs", 50_000, "--resume"]
        first = self.start_long_run([*DISTRIBUTED, *flags])
        (error,) = self.errors_of(self.launch(*2 * [[*DISTRIBUTED, *flags]]))
        self.assertIn("another run is writing to", error)
        self.assertIsNone(first.poll())
        first.terminate()
        first.communicate()
        shutil.rmtree(self.folder / "run")
        (error,) = self.errors_of(self.launch(*2 * [[*MNIST, *flags]]))
        self.assertIn("another run is writing to", error)

    def test_no_mpi_starts_without_the_flag(self):
        broken = os.environ | MPI_SETTINGS | {"OMPI_MCA_pml": "no-such-component"}
        self.succeed(*TUTORIAL, "--epochs", 1, env=broken)
        job = self.start(*TUTORIAL, "--epochs", 1, "--distributed", env=broken)
        output, _ = job.communicate()
        self.assertNotEqual(job.returncode, 0)  # Open MPI's own message is sometimes lost
        self.assertNotIn("epoch", output)

    def test_image_train_trains_and_scores_on_ranks(self):
        for i in range(22):
            colour = (200, 9 * i, 0) if i % 2 else (0, 9 * i, 200)
            write_png(self.folder / "data" / f"class {i % 2}" / f"{i}.png", 20 * [20 * colour])
        (self.folder / "data" / "class 0" / "cut.png").write_bytes(b"\x89PNG")
        program = [BUILD / "examples" / "image_train", "--data", "data", "--threads", 1]
        sizes = {"patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
        config = {"num_classes": 2, "image_size": 16, "transformer_config": sizes}
        (self.folder / "config.json").write_text(json.dumps(config))
        training = [
            *program,
            "--config",
            "config.json",
            "--epochs",
            3,
            "--batch-size",
            5,
            "--eps",
            1e-4,
        ]
        losses = []
        for ranks in (1, 3):
            command = [*training, "--distributed", "--out", ranks, "--metrics", f"{ranks}.jsonl"]
            job = self.launch(*ranks * [command])
            _, errors = job.communicate()
            self.assertEqual((job.returncode, errors.count("cut.png")), (0, 1), errors)
            losses.append(json.loads(self.content(f"{ranks}.jsonl").splitlines()[-1])["test_loss"])
        self.assertAlmostEqual(*losses, delta=1e-4)
        scoring = [*program, "--model", 3, "--eval-only"]
        self.assertEqual(self.finish(*3 * [[*scoring, "--distributed"]]), self.finish(scoring))
        self.finish([*training, "--seed", 1, "--out", "other"])
        other = [*program, "--model", "other", "--eval-only", "--distributed"]
        errors = self.errors_of(self.launch([*scoring, "--distributed"], other), "image_train: ")
        self.assertIn("the ranks disagree on the model: rank 1 has other outputs", errors[-1])

    def test_ranks_fit_the_head_that_one_process_fits(self):
        for i in range(22):
            colour = (120, 9 * i, 100) if i % 2 else (100, 9 * i, 120)
            write_png(self.folder / "data" / f"class {i % 2}" / f"{i}.png", 20 * [20 * colour])
        program = [BUILD / "examples" / "image_train", "--data", "data", "--threads", 1]
        program += ["--model", MODELS / "timm_mean", "--freeze", "--distributed"]
        heads = []
        for ranks in (1, 3):
            self.finish(*ranks * [[*program, "--out", ranks]])
            heads.append(read_tensors(self.folder / f"{ranks}/model.safetensors")["head.weight"])
        for alone, shared in zip(*heads, strict=True):
            self.assertAlmostEqual(alone, shared, delta=0.02 * max(map(abs, heads[0])))
        self.assertIn("already finished", self.finish(*2 * [[*program, "--out", 3, "--resume"]]))

    def test_the_benchmark_counts_its_ranks(self):
        self.needs_full_speed()
        command = [BUILD / "bench" / "ranks_bench", "--batch", 2, "--steps", 1, "--json"]
        row = json.loads(self.finish(command, command))
        self.assertEqual(row["ranks"], 2)
        self.assertAlmostEqual(row["images_per_second"] * row["mean_ms"], 2000, delta=1)


if __name__ == "__main__":
    unittest.main()
