"""Serves a folder to a browser, and waits for its page to post a result."""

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


def call_module(folder, module, argument, command_for, timeout, environment=None):
    """Call the default export of a JavaScript module in a page served from `folder`, with JSON in and out.

    `command_for` takes an empty folder for a profile, and gives the browser's command line, less the page.
    """
    shutil.copy(module, Path(folder, "main.mjs"))
    Path(folder, "argument.json").write_text(json.dumps(argument))
    Path(folder, "main.html").write_text("""<!doctype html><body><script type="module">
        const call = async () => (await import("./main.mjs")).default(await (await fetch("argument.json")).json());
        const outcome = await call().then((value) => ({ value }), (error) => ({ error: `${error.stack ?? error}` }));
        fetch("/", { method: "POST", body: JSON.stringify(outcome) });
    </script>""")
    with _serving(folder) as server, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [*command_for(profile), f"http://127.0.0.1:{server.server_port}/main.html"]
        log = Path(folder, "browser.log")
        with log.open("wb") as output:
            browser = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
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
