import io
import json
import logging
import pickle
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

from glinfer._cli import main
from glinfer._cli.terminal import reporting
from support.models import assert_close, make_model, noise

WEIGHTS = noise(4, 3)
AWKWARD = '../[bold]"*/\n</script>\x1b[2J'


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(make_model("p = MatMul(x, w) y = Relu(p)", {"x": ("float32", ["n", 4])}, {"w": WEIGHTS}), "one.onnx")
    pair = {"a": ("float32", [2, 4]), "b": ("float32", [2, 4])}
    onnx.save(make_model("y_sum = Add(a, b) y_difference = Sub(a, b)", pair), "two.onnx")
    np.save("x.npy", noise(2, 4))


@pytest.fixture
def glinfer(capsys):
    """Runs a command line, checks its status, and gives what it printed: to stderr if it failed."""

    def call(line, *more, status=0):
        try:
            got = main([*line.split(), *more])
        except SystemExit as exit:
            got = exit.code
        out, err = capsys.readouterr()
        assert got == status, err
        return err if status else out

    return call


def in_a_process(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


def test_run_writes_the_answer(glinfer, backend):
    assert "y: float32 [2, 3]" in glinfer(f"run one.onnx -i x.npy -o y.npy --backend {backend} --no-host-fallback")
    assert_close([np.load("y.npy")], [np.maximum(noise(2, 4) @ WEIGHTS, 0)])


@pytest.mark.parametrize("inputs", ["-i both.npz", "-i a=x.npy -i b=k=v.npy", "-i b=both.npz -i a=x.npy"])
def test_run_takes_inputs_by_name(glinfer, inputs):
    a, b = noise(2, 4), noise(2, 4, seed=1)
    np.savez_compressed("both.npz", b=b, a=a)
    np.save("k=v.npy", np.asfortranarray(b).astype(">f4"))
    glinfer(f"run two.onnx {inputs} -o out.npz --backend numpy")
    with np.load("out.npz") as saved:
        assert_close([saved["y_sum"], saved["y_difference"]], [a + b, a - b])


def test_run_generates_inputs_and_picks_an_output(glinfer):
    report = json.loads(glinfer("run two.onnx --shape a=2x4 --only y_sum -o y.npy --backend numpy --json"))
    assert report["outputs"] == {"y_sum": {"dtype": "float32", "shape": [2, 4]}}
    assert np.load("y.npy").std() > 0


def test_run_saves_strings_and_sequences_without_pickle(glinfer):
    body = "y_text = Identity(s) y_items = SequenceConstruct(x, x)"
    onnx.save(make_model(body, {"s": ("object", [2]), "x": ("float32", [2, 4])}), "mixed.onnx")
    np.save("s.npy", np.array(["é", "b"]))
    glinfer("run mixed.onnx -i s=s.npy -i x=x.npy -o out.npz --backend numpy")
    with np.load("out.npz", allow_pickle=False) as saved:
        assert saved["y_text"].tolist() == ["é", "b"]
        assert_close([saved["y_items/1"]], [noise(2, 4)])


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("run missing.onnx", "missing.onnx"),
        ("run x.npy", "x.npy is not an ONNX model"),
        ("run one.onnx", "'x'"),
        ("run one.onnx -i missing.npy", "missing.npy"),
        ("run one.onnx -i z=x.npy", "'z'"),
        ("run one.onnx -i x.npy -i x=x.npy", "twice"),
        ("run one.onnx -i doubles.npy", "float64"),
        ("run one.onnx -i objects.npy", "never unpickled"),
        ("run one.onnx -i objects.npz", "never unpickled"),
        ("run one.onnx -i pickle.npy", "not a .npy"),
        ("run one.onnx -i truncated.npy", "truncated.npy"),
        ("run one.onnx -i x.npy -o nowhere/y.npy", "nowhere"),
        ("run one.onnx -i x.npy --backend metal", "metal"),
        ("run one.onnx -i x.npy --device 7", "7"),
        ("run one.onnx -i x.npy --option colour=1", "colour"),
        ("run two.onnx -i x.npy", "NAME=x.npy"),
        ("run two.onnx -i a=x.npy -i b=x.npy -o y.npy", "--only"),
        ("inspect one.onnx --shape x=2,5", "'x'"),
        ("check one.onnx --oracle delphi", "delphi"),
    ],
)
def test_an_error_is_one_line_that_names_the_culprit(glinfer, line, culprit, tmp_path):
    np.save("doubles.npy", np.zeros((2, 4)))
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", x=np.array([{}]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(noise(2, 4)))
    (tmp_path / "truncated.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-5])
    command, rest = line.split(maxsplit=1)
    [message] = glinfer(f"{command} --backend numpy {rest}", status=1).splitlines()
    assert message.startswith("glinfer: error: ")
    assert culprit in message


def test_no_driver_adds_to_that_line():
    result = in_a_process("-m", "glinfer", "run", "one.onnx", "-i", "z=x.npy")
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr


@pytest.mark.parametrize("line", ["", "dance", "run", "run one.onnx --shape x=-1", "run one.onnx -o y.txt"])
def test_misuse_is_one_line(glinfer, line):
    [message] = glinfer(line, status=2).splitlines()
    assert "--help" in message


@pytest.mark.parametrize(
    ("command", "text", "key"),
    [
        ("inspect", "fused into", "launches"),
        ("profile", "GFLOP/s", "kernels"),
        ("check", "against onnxruntime", "outputs"),
        ("bench", "median", "median"),
    ],
)
def test_each_report_is_a_table_or_json(glinfer, command, text, key):
    line = f"{command} one.onnx --shape x=5,4 --backend numpy"
    assert text in glinfer(line)
    report = json.loads(glinfer(f"{line} --json"))
    assert report["inputs"] == {"x": [5, 4]}
    assert report[key]


def test_check_fails_when_an_output_differs(glinfer):
    onnx.save(make_model("r = RandomNormalLike(x) y = Add(r, x)", {"x": ("float32", [8])}), "random.onnx")
    assert "the first node that differs is RandomNormalLike 'r'" in glinfer(
        "check random.onnx --backend numpy", status=1
    )


def test_names_stay_text(glinfer, backend, tmp_path):
    model = make_model("y0 = Relu(x) y1 = Neg(x)", {"x": ("float32", [2, 4])})
    for node, output, name in zip(model.graph.node, model.graph.output, [AWKWARD, "file"], strict=True):
        node.output[0] = output.name = name
    onnx.save(model, "named.onnx")
    before = set(tmp_path.rglob("*"))
    printed = glinfer(f"inspect named.onnx --shaders out/shaders --backend {backend}")
    written = {path.parent for path in set(tmp_path.rglob("*")) - before if path.is_file()}
    assert written == (set() if backend == "numpy" else {tmp_path / "out/shaders"})
    printed += glinfer(f"run named.onnx -i x.npy -o out.npz --backend {backend}")
    printed += glinfer(f"profile named.onnx --trace trace.json --runs 1 --backend {backend}")
    assert "\x1b" not in printed
    assert printed.count(r'[bold]"*/\n</script>') >= 3
    with np.load("out.npz") as saved:
        assert list(saved) == [AWKWARD, "file"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any(f"Relu {AWKWARD!r}" in event["args"].get("nodes", ()) for event in events)


@pytest.fixture
def piped(monkeypatch):
    """Runs a command line on a model with foreign names, and gives what it wrote to a pipe in a Windows code page."""
    model = make_model("y = Relu(x)", {"x": ("float32", [2, 4])})
    model.graph.input[0].name = model.graph.node[0].input[0] = "é输入"
    model.graph.output[0].name = model.graph.node[0].output[0] = "é输出"
    onnx.save(model, "模型.onnx")

    def call(line):
        with io.TextIOWrapper(io.BytesIO(), "cp1252") as pipe, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", pipe)
            assert main(line.split()) == 0
            return pipe.buffer.getvalue().decode("cp1252")

    return call


@pytest.mark.parametrize("command", ["run", "inspect", "profile", "check", "bench"])
def test_a_pipe_gets_escapes_for_what_its_encoding_lacks(piped, command):
    line = f"{command} 模型.onnx -i é输入=x.npy --backend numpy"
    printed = piped(line)
    assert r"é\u8f93" in printed
    assert len({len(row) for row in printed.splitlines() if row.startswith("|")}) <= 2  # inspect has two tables
    report = json.loads(piped(f"{line} --json"))
    assert list(report["outputs" if command == "run" else "inputs"]) == ["é输出" if command == "run" else "é输入"]


def test_a_plugins_command_gets_those_escapes_too(piped):
    pytest.importorskip("glinfer_webgl_compat")
    assert r"wrote \u7ad9" in piped("export 模型.onnx -o 站")


def test_devices_lists_each_backend(glinfer, backend):
    [listed] = [entry for entry in json.loads(glinfer("devices --json")) if entry["backend"] == backend]
    assert listed["devices"][0]["name"] in glinfer("devices")


def test_doctor_runs_a_model_on_each_backend(glinfer, backends):
    report = json.loads(glinfer("doctor --json"))
    examined = {entry["backend"]: entry for entry in report["backends"]}
    assert [examined[name]["error"] for name in backends] == [None] * len(backends)
    assert all(examined[name]["limits"] for name in backends if name != "numpy")
    assert f"numpy: {np.__version__}" in glinfer("doctor")


def test_plugins_add_commands_and_broken_ones_are_named(tmp_path):
    """`python -m` looks for distributions in the working folder too."""
    (tmp_path / "greeter-1.dist-info").mkdir()
    (tmp_path / "greeter-1.dist-info/METADATA").write_text("Name: greeter\nVersion: 1\n")
    (tmp_path / "greeter-1.dist-info/entry_points.txt").write_text("[glinfer]\ngreeter = greeter\nbad = absent\n")
    (tmp_path / "greeter.py").write_text(
        "from glinfer.hooks import Command, hookimpl\n"
        "greet = Command('greet', 'say 100% hello', lambda p: p.add_argument('who'), lambda a: print(a.who) or 3)\n"
        "glinfer_commands = hookimpl(lambda: [greet])\n"
    )
    assert "say 100% hello" in in_a_process("-m", "glinfer", "--help").stdout
    greeted = in_a_process("-m", "glinfer", "greet", "world")
    assert (greeted.returncode, greeted.stdout) == (3, "world\n")
    listed = " ".join(in_a_process("-m", "glinfer", "plugins").stdout.replace("|", " ").split())
    assert "greeter greeter commands greet" in listed
    assert "bad greeter FAILED loading it raised ModuleNotFoundError: No module named 'absent'" in listed


def test_help_imports_nothing_heavy():
    result = in_a_process("-X", "importtime", "-m", "glinfer", "--help")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "doctor" in result.stdout
    assert "pluggy" in imported
    assert not imported & {"numpy", "onnx", "rich", "moderngl", "wgpu", "OpenGL"}


def test_a_terminal_sees_progress_and_then_warnings(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    with reporting():
        logging.getLogger("glinfer.some_plugin").debug("compiling 3 of 9")
        logging.getLogger("glinfer").warning("slow")
        deadline = time.monotonic() + 30
        while "compiling" not in sys.stderr.getvalue() and time.monotonic() < deadline:
            time.sleep(0.05)
    assert sys.stderr.getvalue().endswith("compiling 3 of 9\r\x1b[Kglinfer: warning: slow\n")
