"""Build one of the example pages into a folder that any web server can serve.

python examples/web/build.py filter    # paints a video or the camera, live
python examples/web/build.py search    # search as you type, with all-MiniLM-L6-v2 (a 90 MB download)
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from painting import make_model

HERE = Path(__file__).parent
REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def export(model, site, *options):
    command = [sys.executable, "-m", "glinfer", "export", model, "--target", "auto", "-o", site / "model", *options]
    subprocess.run(command, check=True)


def build_filter(site):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(make_model(), Path(folder, "painting.onnx"))
        export(Path(folder, "painting.onnx"), site, "--size", "height=16:960", "--size", "width=16:960")


def build_search(site):
    tokenizer = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    (site / "vocabulary.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
    sizes = "--size", "batch_size=1", "--size", "sequence_length=2:128"
    export(hf_hub_download(REPOSITORY, "onnx/model.onnx"), site, *sizes, "--precision", "float16")


def main():
    pages = {"filter": build_filter, "search": build_search}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", choices=pages)
    parser.add_argument("-o", "--output", type=Path, default=Path("build/web"), help="the page's folder is made here")
    arguments = parser.parse_args()
    site = arguments.output / arguments.page
    shutil.copytree(HERE / arguments.page, site, dirs_exist_ok=True)
    shutil.copy(HERE / "style.css", site)
    pages[arguments.page](site)
    print(f'Run this, and open http://localhost:8000:\n  python -m http.server --bind 127.0.0.1 --directory "{site}"')


if __name__ == "__main__":
    main()
