"""The subcommand that writes a model as a folder for a web page."""

from argparse import Namespace

from glinfer._cli.terminal import say
from glinfer._extras import how_to_install_gpu_backends
from glinfer._registry import installed
from glinfer.errors import InputError
from glinfer.export import ExportTarget
from glinfer.export._bundle import Request, bundle
from glinfer.export._folder import write_folder


def export(arguments: Namespace) -> None:
    targets = _chosen(arguments.target)
    shapes, sizes, limits = map(dict, (arguments.shape, arguments.size, arguments.limit))
    files = bundle(Request(arguments.model, targets, shapes, sizes, arguments.only, limits, arguments.precision))
    for path in write_folder(arguments.output, files):
        say(f"wrote {path} ({len(files[path.name]):,} bytes)")


def _chosen(name: str | None) -> list[ExportTarget]:
    """The targets for a value of `--target`. If the plugin with the default one is absent, the default is `auto`."""
    registry = installed()
    targets = registry.export_targets
    if name in targets:
        return [targets[name]]
    ranked = sorted((x for x in targets.values() if x.priority is not None), key=lambda x: -(x.priority or 0))
    if name is None and (default := [target for target in targets.values() if target.is_default]):
        return default[:1]
    if name in (None, "auto") and ranked:
        return ranked
    if not targets:
        raise InputError(registry.explain(f"no plugin with a target is installed: {how_to_install_gpu_backends()}"))
    raise InputError(registry.explain(f"there is no target {name!r}: choose from {', '.join(['auto', *targets])}"))
