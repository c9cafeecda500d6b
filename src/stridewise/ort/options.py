"""`SessionOptions` and `RunOptions`. Most of what they say tunes machinery that stridewise does not have."""

import enum
import operator
import os
from collections.abc import Callable
from typing import Any, ClassVar

from stridewise.ort.failures import error


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT, ORT_ENABLE_ALL = 0, 1, 2, 3, 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL, ORT_PARALLEL = range(2)


class ExecutionOrder(enum.IntEnum):
    DEFAULT, PRIORITY_BASED, MEMORY_EFFICIENT = range(3)


def _as_type_of(default: Any, value: Any) -> Any:
    """As ONNX Runtime converts it. One of its own enumerations stands for ours."""
    kind = type(default)
    if isinstance(default, enum.Enum) and type(value).__name__ == kind.__name__:
        return kind(int(value))
    if kind is str and isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if kind is bool and (value is None or hasattr(value, "__bool__")):
        return bool(value)
    return operator.index(value if kind is int else None)  # type: ignore[arg-type]


class _Options:
    """Attributes of fixed names and types, and the calls that have been made."""

    _DEFAULTS: ClassVar[dict[str, Any]]
    _calls: list[tuple[Any, ...]]

    def __init__(self) -> None:
        vars(self).update(self._DEFAULTS, _calls=[])

    def __getattr__(self, name: str) -> Any:
        raise error("AttributeError", f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._DEFAULTS:
            raise error("AttributeError", f"{type(self).__name__} has no attribute {name!r}")
        try:
            vars(self)[name] = _as_type_of(self._DEFAULTS[name], value)
        except TypeError:
            kind = type(self._DEFAULTS[name]).__name__
            raise error("TypeError", f"{name} must be of the type {kind}, but is {value!r}") from None

    def _add_entry(self, method: str, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise error("TypeError", f"{method}: expected two strings, but got {key!r} and {value!r}")
        self._calls.append((method, key, value))

    def pairs(self, method: str) -> dict[Any, Any]:
        return {call[1]: call[2] for call in self._calls if call[0] == method}

    def _entry(self, method: str, key: str) -> str:
        if key not in self.pairs(method):
            raise error("RuntimeError", f"{type(self).__name__} does not have configuration with key: {key}")
        return self.pairs(method)[key]

    def for_original(self, module: Any) -> Any:
        """The real ONNX Runtime's object of the same meaning."""
        result = getattr(module, type(self).__name__)()
        for name, default in self._DEFAULTS.items():
            if (value := getattr(self, name)) != default:
                is_named = isinstance(value, enum.Enum)
                setattr(result, name, getattr(getattr(module, type(value).__name__), value.name) if is_named else value)
        for method, *arguments in self._calls:
            getattr(result, method)(*arguments)
        return result


def _beyond_us(method: str) -> Callable[..., None]:
    def note(self: "SessionOptions", *arguments: Any) -> None:
        self._calls.append((method, *arguments))

    return note


class SessionOptions(_Options):
    _DEFAULTS: ClassVar = {
        "intra_op_num_threads": 0,
        "use_deterministic_compute": False,
        # A session refuses these.
        "enable_profiling": False,
        "optimized_model_filepath": "",
        # These change nothing.
        "inter_op_num_threads": 0,
        "use_per_session_threads": True,
        "enable_cpu_mem_arena": True,
        "enable_mem_pattern": True,
        "enable_mem_reuse": True,
        "execution_mode": ExecutionMode.ORT_SEQUENTIAL,
        "execution_order": ExecutionOrder.DEFAULT,
        "graph_optimization_level": GraphOptimizationLevel.ORT_ENABLE_ALL,
        "log_severity_level": -1,
        "log_verbosity_level": 0,
        "logid": "",
        "profile_file_prefix": "onnxruntime_profile_",
    }
    _HONOURED = "add_session_config_entry", "add_free_dimension_override_by_name"
    _REFUSED_ENTRIES = "ep.context_enable", "session.disable_cpu_ep_fallback"

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._add_entry("add_session_config_entry", key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._entry("add_session_config_entry", key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._calls.append(("add_free_dimension_override_by_name", name, size))

    def has_providers(self) -> bool:
        return any(call[0].startswith("add_provider") for call in self._calls)

    add_external_initializers = _beyond_us("add_external_initializers")
    add_external_initializers_from_files_in_memory = _beyond_us("add_external_initializers_from_files_in_memory")
    add_free_dimension_override_by_denotation = _beyond_us("add_free_dimension_override_by_denotation")
    add_initializer = _beyond_us("add_initializer")
    add_provider = _beyond_us("add_provider")
    add_provider_for_devices = _beyond_us("add_provider_for_devices")
    register_custom_ops_library = _beyond_us("register_custom_ops_library")
    set_provider_selection_policy = _beyond_us("set_provider_selection_policy")

    def unhonoured(self) -> list[str]:
        """What has been asked for that stridewise cannot do."""
        entries = self.pairs("add_session_config_entry")
        return [
            *(name for name in ("enable_profiling", "optimized_model_filepath") if getattr(self, name)),
            *(key for key in self._REFUSED_ENTRIES if entries.get(key) == "1"),
            *dict.fromkeys(method for method, *_ in self._calls if method not in self._HONOURED),
        ]


class RunOptions(_Options):
    _DEFAULTS: ClassVar = {
        "terminate": False,
        "only_execute_path_to_fetches": False,
        "log_severity_level": -1,
        "log_verbosity_level": 0,
        "logid": "",
    }

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._add_entry("add_run_config_entry", key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entry("add_run_config_entry", key)
