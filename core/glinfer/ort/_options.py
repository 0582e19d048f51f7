"""SessionOptions and RunOptions. Nearly all of them tune onnxruntime, and are only kept to be read back."""

import enum
from dataclasses import dataclass, field

from glinfer.errors import InputError, UnsupportedError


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

    add_session_config_entry = _Configurable._add_entry
    get_session_config_entry = _Configurable._get_entry

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Without effect: a plan is made for the sizes that are fed."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def register_custom_ops_library(self, path: str) -> None:
        """Without effect. If the model uses one of the library's operators, opening it names that operator."""

    def add_initializer(self, *arguments: object) -> None:
        """Refused, since ignoring it would run the model with other weights."""
        raise UnsupportedError("weights cannot be given through SessionOptions: put them in the model, or feed them")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass(eq=False)
class RunOptions(_Configurable):
    only_execute_path_to_fetches: bool = False
    #: A run that starts while this is set raises.
    terminate: bool = False

    add_run_config_entry = _Configurable._add_entry
    get_run_config_entry = _Configurable._get_entry
