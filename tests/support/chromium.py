"""Opens a folder's page in headless Chromium, and waits for the page to post its result."""

import contextlib
import functools
import http.server
import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

CHROMIUM = shutil.which("chromium")
RENDERERS = {
    "swiftshader": ["--use-gl=angle", "--use-angle=swiftshader", "--enable-unsafe-swiftshader"],
    "system": ["--use-gl=angle", "--use-angle=gl-egl", "--ignore-gpu-blocklist"],
}
_FLAGS = [
    "--headless",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-dev-shm-usage",
    "--disable-gpu-watchdog",  # a busy machine with a software renderer looks like a hung GPU
]


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        self.server.results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def _serving(folder):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=folder)) as server:
        server.results = queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def run_module(folder, module, argument, renderer, timeout):
    """Call the default export of a JavaScript module in a page served from `folder`, with JSON in and out."""
    shutil.copy(module, Path(folder, "main.mjs"))
    Path(folder, "argument.json").write_text(json.dumps(argument))
    Path(folder, "main.html").write_text("""<!doctype html><body><script type="module">
        const call = async () => (await import("./main.mjs")).default(await (await fetch("argument.json")).json());
        const outcome = await call().then((value) => ({ value }), (error) => ({ error: `${error.stack ?? error}` }));
        fetch("/", { method: "POST", body: JSON.stringify(outcome) });
    </script>""")
    with _serving(folder) as server, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium has no sandbox for root
        page = f"http://127.0.0.1:{server.server_port}/main.html"
        command = [CHROMIUM, *_FLAGS, *RENDERERS[renderer], *sandbox, f"--user-data-dir={profile}", page]
        log = Path(folder, "chromium.log")
        with log.open("wb") as output:
            browser = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            outcome = server.results.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError(f"the page gave no result:\n{log.read_text(errors='replace')[-2000:]}") from None
        finally:
            os.killpg(browser.pid, signal.SIGKILL)
            browser.wait()
    if "error" in outcome:
        raise RuntimeError(outcome["error"])
    return outcome["value"]
