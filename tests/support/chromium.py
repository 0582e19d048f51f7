"""Runs a JavaScript module in headless Chromium."""

import os
import shutil

from support.browser import call_module

CHROMIUM = shutil.which("chromium")
RENDERERS = {
    "swiftshader": [
        *("--use-gl=angle", "--use-angle=swiftshader", "--enable-unsafe-swiftshader"),
        # Without Vulkan, WebGPU computes, but loses its device when it meets a canvas or a video.
        *("--enable-features=Vulkan", "--use-vulkan=swiftshader", "--use-webgpu-adapter=swiftshader"),
    ],
    "gpu": [
        *("--use-angle=vulkan", "--enable-features=Vulkan", "--disable-vulkan-surface"),
        *("--enable-gpu", "--ignore-gpu-blocklist", "--enable-dawn-features=vulkan_enable_f16_on_nvidia"),
    ],
    "system": ["--use-gl=angle", "--use-angle=gl-egl", "--ignore-gpu-blocklist"],
}
_FLAGS = [
    "--headless",
    "--no-first-run",
    "--enable-unsafe-webgpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-dev-shm-usage",
    "--disable-gpu-watchdog",  # a busy machine with a software renderer looks like a hung GPU
]


def run_module(folder, module, argument, renderer, timeout):
    def command_for(profile):
        sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium has no sandbox for root
        return [CHROMIUM, *_FLAGS, *RENDERERS[renderer], *sandbox, f"--user-data-dir={profile}"]

    return call_module(folder, module, argument, command_for, timeout)
