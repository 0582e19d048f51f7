"""An example plugin. Each hook imports what it needs, so that `glinfer --help` stays quick."""

import glinfer


@glinfer.hookimpl
def glinfer_ops():
    from glinfer_acme.moving_max import moving_max
    from glinfer_acme.shift_gate import shift_gate

    return [shift_gate, moving_max]


@glinfer.hookimpl
def glinfer_passes():
    from glinfer_acme.moving_max import MERGE_WINDOWS

    return [MERGE_WINDOWS]


@glinfer.hookimpl
def glinfer_kernels():
    from glinfer_acme.shader import KERNEL

    return [KERNEL]
