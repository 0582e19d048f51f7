"""Each engine, as a function from a case to a callable that runs it once, NumPy in and out."""

import functools
from collections.abc import Callable
from pathlib import Path

import networks
import numpy as np
from networks import Case

Run = Callable[[], np.ndarray]


def glinfer_run(case: Case, folder: Path, **options) -> Run:
    import glinfer

    session = glinfer.InferenceSession(case.path(folder), host_fallback=False, **options)
    feeds = case.feeds()

    def run() -> np.ndarray:
        return session.run(None, feeds)[0]

    run.session = session
    return run


@functools.cache
def webgpu_device():
    import onnxruntime
    import onnxruntime_ep_webgpu as provider

    onnxruntime.register_execution_provider_library("webgpu", provider.get_library_path())
    return next(device for device in onnxruntime.get_ep_devices() if device.ep_name == provider.get_ep_name())


def onnxruntime_session(path: Path, sizes: dict[str, int], webgpu: dict[str, str] | None):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)  # fixed sizes are the peer's best case
    if webgpu is None:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    options.enable_mem_pattern = "enableGraphCapture" not in webgpu
    options.add_provider_for_devices([webgpu_device()], {"preserveDevice": "1", **webgpu})
    session = onnxruntime.InferenceSession(path, options)
    if "WebGpuExecutionProvider" not in session.get_providers():
        raise RuntimeError("the WebGPU provider did not start")
    return session


def _session_for(case: Case, folder: Path, webgpu: dict[str, str] | None):
    return onnxruntime_session(case.path(folder), {"batch": case.batch, "size": case.size}, webgpu)


def onnxruntime_run(case: Case, folder: Path, webgpu: dict[str, str] | None = None) -> Run:
    session, feeds = _session_for(case, folder, webgpu), case.feeds()
    return lambda: session.run(None, feeds)[0]


def captured_webgpu_run(case: Case, folder: Path) -> Run:
    import onnxruntime
    from onnxruntime import OrtValue

    session, feeds = _session_for(case, folder, {"enableGraphCapture": "1"}), case.feeds()
    result = np.empty_like(np.load(case.reference(folder)))
    memory = webgpu_device().memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT)
    arrays = [*feeds.values(), result]
    *inputs, output = (OrtValue.ortvalue_from_shape_and_type(x.shape, x.dtype, memory_info=memory) for x in arrays)
    *sources, target = map(OrtValue.ortvalue_from_numpy, arrays)
    binding = session.io_binding()
    for name, value in zip(feeds, inputs, strict=True):
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output("output", output)

    def run() -> np.ndarray:
        onnxruntime.copy_tensors(sources, inputs)
        session.run_with_iobinding(binding)
        onnxruntime.copy_tensors([output], [target])
        return result

    return run


def full_precision_torch():
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    return torch


def _torch_function(case: Case, folder: Path):
    """The network on the GPU. In float16 its inputs and its output stay float32, as in the converted model."""
    torch, model = full_precision_torch(), networks.module(case.network)
    model.load_state_dict(torch.load(folder / f"{case.network}.pt"))
    model = model.cuda()
    if case.form != "float16":
        return model
    model.half()
    return lambda *inputs: model(*(x.half() if x.is_floating_point() else x for x in inputs)).float()


def torch_graph_run(case: Case, folder: Path) -> Run:
    torch, model = full_precision_torch(), _torch_function(case, folder)
    inputs = list(map(torch.from_numpy, case.feeds().values()))
    fixed, graph = [x.cuda() for x in inputs], torch.cuda.CUDAGraph()
    model(*fixed)
    with torch.cuda.graph(graph):
        output = model(*fixed)

    def run() -> np.ndarray:
        for target, source in zip(fixed, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return output.cpu().numpy()

    return run


ENGINES: dict[str, Callable[[Case, Path], Run]] = {
    "vulkan": functools.partial(glinfer_run, backend="vulkan"),
    "gl": functools.partial(glinfer_run, backend="gl"),
    "wgpu": functools.partial(glinfer_run, backend="wgpu"),
    "webgpu": functools.partial(onnxruntime_run, webgpu={}),
    "webgpu-capture": captured_webgpu_run,
    "torch-graph": torch_graph_run,
}
