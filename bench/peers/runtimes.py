"""Inference in ONNX Runtime and OpenVINO, from the model of torch_work.py."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from job import Job, Work
from torch_work import model_and_images


@contextmanager
def exported(job: Job) -> Iterator[tuple[Path, torch.Tensor]]:
    """The model as an ONNX file, and its input."""
    model, images = model_and_images(job)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        file = Path(folder) / "model.onnx"
        torch.onnx.export(
            model.eval(),
            (images[:1],),
            file,
            input_names=["images"],
            dynamic_axes={"images": {0: "batch"}},
            opset_version=20,
            dynamo=False,
        )
        yield file, images


def onnx_runtime(job: Job, threads: int) -> Work:
    """All graph optimisations; int8 is dynamic quantisation, which it advises for transformers."""
    import onnxruntime
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_free_dimension_override_by_name("batch", job.batch)
    with exported(job) as (file, images):
        if job.precision == "int8":
            quant_pre_process(file, file, skip_symbolic_shape=True)
            quantize_dynamic(file, file, op_types_to_quantize=["MatMul"])
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    inputs = {"images": images.numpy()}
    return lambda: session.run(None, inputs)


def openvino(job: Job, threads: int) -> Work:
    """A static shape and the latency hint; int8 is NNCF's, calibrated, for transformers."""
    import openvino as ov

    with exported(job) as (file, images):
        converted = ov.Core().read_model(file)
    converted.reshape(list(images.shape))
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if job.precision == "int8":
        import nncf

        converted = nncf.quantize(
            converted,
            nncf.Dataset([images.numpy()]),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=1,
        )
    else:
        settings["INFERENCE_PRECISION_HINT"] = {"fp32": "f32", "bf16": "bf16"}[job.precision]
    request = ov.Core().compile_model(converted, "CPU", settings).create_infer_request()
    inputs = [images.numpy()]
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)
