"""Runs a JavaScript module in Firefox, on a display of its own, since headless Firefox has no WebGL without one."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from support.browser import call_module

FIREFOX, XVFB = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("Xvfb")
_PREFERENCES = {
    "webgl.force-enabled": True,  # on a software renderer too
    "dom.max_script_run_time": 0,
    # It looks up no name, so it reaches only the page. The services that would try are off as well.
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.auto": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.search.update": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "toolkit.telemetry.enabled": False,
    # No page of its own comes before ours.
    "browser.aboutwelcome.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.preonboarding.enabled": False,
    "browser.shell.checkDefaultBrowser": False,
    "browser.startup.homepage_override.mstone": "ignore",
}


@contextlib.contextmanager
def _display():
    command = [XVFB, "-displayfd", "1", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f":{int(server.stdout.readline())}"
        finally:
            server.terminate()


def _command_for(profile):
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _PREFERENCES.items())
    Path(profile, "user.js").write_text("".join(lines))
    return [FIREFOX, "--no-remote", "--profile", profile]


def run_module(folder, module, argument, timeout):
    with _display() as display:
        own = {"DISPLAY": display, "MOZ_ENABLE_WAYLAND": "0", "MOZ_CRASHREPORTER_DISABLE": "1", "HOME": str(folder)}
        return call_module(folder, module, argument, _command_for, timeout, os.environ | own)
