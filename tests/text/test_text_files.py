"""Finding a model's files, in folders and on a hub."""

import contextlib
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import pytest

from glinfer.errors import InputError, ModelError
from glinfer_text import Chat
from glinfer_text._files import find_files
from support.decoders import greedy_answer, write_folder, write_json

COMMIT = "c0" * 20


@pytest.fixture
def community(tmp_path):
    """The layout of onnx-community: several files in onnx/, and the rest above."""
    write_folder(tmp_path / "repository", "genai", file="onnx/model_q4.onnx")
    (tmp_path / "repository" / "genai_config.json").unlink()
    return write_folder(tmp_path / "repository", file="onnx/model.onnx")


def test_a_file_is_chosen_by_its_path_or_its_name(community):
    assert find_files(community, None).onnx == community / "onnx/model.onnx"
    wanted = community / "onnx/model_q4.onnx"
    for model, file in [(community, "model_q4.onnx"), (community, ".\\onnx\\model_q4.onnx"), (wanted, None)]:
        files = find_files(model, file)
        assert (files.onnx, files.companions["tokenizer.json"]) == (wanted, community / "tokenizer.json")
    (community / "onnx/model.onnx").rename(community / "onnx/model_fp16.onnx")
    with pytest.raises(InputError, match=r"--file.*onnx/model_fp16.onnx, onnx/model_q4.onnx"):
        find_files(community, None)


def test_the_nearest_companion_wins(folder):
    inner = write_folder(folder / "gpu" / "int4", "genai", file="phi.onnx")
    files = find_files(folder, "phi.onnx")
    assert files.companions["tokenizer.json"] == inner / "tokenizer.json"
    assert files.companions["config.json"] == folder / "config.json"
    (inner / "another.onnx").touch()
    assert find_files(inner, None).onnx == inner / "phi.onnx"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.onnx", None, "has no ONNX file"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", "{}", "cannot read the tokenizer"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("config.json", "{,", "config.json is not valid JSON"),
        ("config.json", "[]", "JSON object"),
        ("generation_config.json", '{"do_sample": true, "top_p": 7}', "model's settings.*top_p"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(ModelError, match=message):
        Chat(folder, backend="numpy")


def test_files_may_have_a_byte_order_mark_and_nulls(folder):
    write_json(folder / "generation_config.json", {"eos_token_id": None, "top_k": None, "do_sample": None})
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig")
    assert "".join(Chat(folder, backend="numpy", max_tokens=3).send("hi")) == greedy_answer("optimum", [], "hi", 3)


def test_a_path_that_is_not_there_is_not_looked_up(tmp_path):
    for model in (str(tmp_path / "gone"), "gone", "gone/model.onnx"):
        with pytest.raises(ModelError, match="there is no folder or file"):
            find_files(model, None)


@contextlib.contextmanager
def hub(folder):
    """Serves a folder as the repository acme/tiny. Gives its address, and the names that were downloaded."""
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hashes, downloaded = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = urllib.parse.urlsplit(self.path).path
            if (name := path.partition(f"/resolve/{COMMIT}/")[2]) in files:
                body = files[name]
                downloaded.extend([name] * (self.command == "GET"))
            elif "/tree/" in path:
                tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": hashes[x]} for x in files]
                body = json.dumps(tree).encode()
            else:
                listing = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": listing}).encode()
            self.send_response(200 if "acme/tiny" in path else 404)
            for header in {"Content-Length": len(body), "ETag": hashes.get(name), "X-Repo-Commit": COMMIT}.items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            server.shutdown()


def test_a_repository_gives_only_the_files_that_are_needed_and_then_works_offline(community, tmp_path):
    def chat(repository, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "*", **variables}
        arguments = f"chat {repository} --file model_q4.onnx --prompt hi --max-tokens 3 --backend numpy".split()
        command = [sys.executable, "-X", "utf8", "-m", "glinfer", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=120)

    wanted = greedy_answer("genai", [], "hi", 3) + "\n"
    with hub(community) as (address, downloaded):
        result = chat("acme/tiny")
        assert result.stdout == wanted, result.stderr
        assert {name for name in downloaded if "onnx" in name} == {"onnx/model_q4.onnx", "onnx/model_q4.onnx_data"}
        assert "there is no folder acme/other, and Hugging Face" in chat("acme/other").stderr
        result = chat("acme/tiny", HF_HUB_OFFLINE="1")
        assert result.stdout == wanted, result.stderr
