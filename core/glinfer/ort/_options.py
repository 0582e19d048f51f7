"""SessionOptions and RunOptions. Nearly all of them tune onnxruntime, and are only kept to be read back."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from glinfer.dtypes import Array
from glinfer.errors import InputError, UnsupportedError
from glinfer.ort._devices import OrtEpDevice
from glinfer.ort._interface import FreeDimensions
from glinfer.ort._values import OrtValue


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False)
class _Configurable:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"there is no configuration entry {key!r}")
        return self._entries[key]


@dataclass(eq=False)
class SessionOptions(_Configurable):
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _free_dimensions: FreeDimensions = field(default_factory=FreeDimensions, init=False)
    _weights: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list, init=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(SessionOptions()) | state)  # an older version's pickle has fewer fields

    add_session_config_entry = _Configurable._add_entry
    get_session_config_entry = _Configurable._get_entry

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Make the session report a size as fixed. A plan is still made for the sizes that are fed."""
        self._free_dimensions.by_name[name] = value

    def add_free_dimension_override_by_denotation(self, name: str, value: int) -> None:
        self._free_dimensions.by_denotation[name.lower()] = value

    def add_provider(self, provider_name: str, provider_options: Mapping[str, Any]) -> None:
        """Ask for a provider. It counts if the session is given none."""
        self._providers.append((provider_name, dict(provider_options)))

    def add_provider_for_devices(self, ep_devices: Sequence[OrtEpDevice], ep_options: Mapping[str, Any]) -> None:
        """Ask for the first of some devices from `get_ep_devices`."""
        if not ep_devices:
            raise InputError("no device is given")
        self.add_provider(ep_devices[0].ep_name, {**ep_devices[0].ep_options, **ep_options})

    def has_providers(self) -> bool:
        return bool(self._providers)

    def add_external_initializers(self, names: Sequence[str], ort_values: Sequence[OrtValue]) -> None:
        """Give the values of some initializers, whose external data is then not looked for."""
        if len(names) != len(ort_values):
            raise InputError(f"there are {len(names)} names of initializers, but {len(ort_values)} values")
        self._weights.update(zip(names, (value.numpy() for value in ort_values), strict=True))

    def register_custom_ops_library(self, path: str) -> None:
        """Without effect. If the model uses one of the library's operators, opening it names that operator."""

    def add_initializer(self, *arguments: object) -> None:
        """Refused, since ignoring it would run the model with other weights."""
        raise UnsupportedError("weights cannot be given in this way: use add_external_initializers, or feed them")

    add_external_initializers_from_files_in_memory = add_initializer


@dataclass(eq=False)
class RunOptions(_Configurable):
    only_execute_path_to_fetches: bool = False
    #: A run that starts while this is set raises.
    terminate: bool = False

    add_run_config_entry = _Configurable._add_entry
    get_run_config_entry = _Configurable._get_entry
