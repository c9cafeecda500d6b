"""`InferenceSession`, on a model that `load` compiles."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise import errors
from stridewise.ort import failures, original
from stridewise.ort.binding import IOBinding, OrtValue, is_value, type_of
from stridewise.ort.failures import error
from stridewise.ort.options import RunOptions, SessionOptions
from stridewise.saved.compiled import Compiled, load_onnx
from stridewise.system import default_threads, host

CPU = "CPUExecutionProvider"
_PRECISION = "stridewise.float32_precision"  # a configuration entry, which ONNX Runtime ignores
_ON_CPU = CPU, "AzureExecutionProvider"  # the second runs no standard operator
_NO_VERSION = 2**63 - 1
_MOST_OVERRIDING = 4  # models, each with other initializers among its inputs
_seeds: list[int] = []


def set_seed(seed: int) -> None:
    """For the random operators of the sessions that are made from now on."""
    _seeds[:] = [seed]
    original.configure("seed", "set_seed", seed)


class NodeArg:
    """An input or an output. An open size is its name, or None."""

    def __init__(self, name: str, type: str, shape: Sequence[int | str | None] | None) -> None:
        self.name, self.type, self._shape = name, type, shape

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._shape or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata:
    def __init__(self, model: Compiled) -> None:
        said, self._entries = model.declared, model.metadata
        self.producer_name, self.domain, self.description = said["producer_name"], said["domain"], said["description"]
        self.graph_name, self.graph_description = said["graph_name"], said["graph_description"]
        self.version = _NO_VERSION if said["version"] is None else said["version"]

    @property
    def custom_metadata_map(self) -> dict[str, str]:
        return dict(self._entries)


def _stamp(path: str | None) -> Any:
    with contextlib.suppress(OSError):
        return path and ((status := os.stat(path)).st_ino, status.st_size, status.st_ctime_ns)


def _provider_names(providers: Any, options: Any) -> list[str]:
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    names = [x[0] if isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], dict) else x for x in listed]
    if not all(isinstance(name, str) for name in names):
        raise error("ValueError", "'providers' values must be either strings or (string, dict) tuples")
    if options and len(options) != len(names):
        raise error("ValueError", "'providers' and 'provider_options' should be the same length if both are given")
    return names


@contextlib.contextmanager
def _errors_as_ours() -> Iterator[None]:
    try:
        yield
    except Exception as cause:
        if (ours := failures.of_original(cause)) is cause:
            raise
        raise ours from None


def _for_original(options: Any) -> Any:
    return options.for_original(original.module()) if isinstance(options, SessionOptions | RunOptions) else options


class InferenceSession:
    """Calls may overlap. After `install`, what stridewise refuses runs in a session of the real ONNX Runtime."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise error("TypeError", f"Unable to load from type '{type(path_or_bytes)}'")
        if sess_options is not None and not isinstance(sess_options, SessionOptions):
            raise error("TypeError", f"sess_options must be stridewise.ort's SessionOptions, not {type(sess_options)}")
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.path.abspath(path_or_bytes)
        self._model_path = None if isinstance(self._source, bytes) else self._source
        self._options, self._more, self._stamp = sess_options or SessionOptions(), kwargs, _stamp(self._model_path)
        self._theirs: Any = None
        self._model: Compiled | None = None
        self._lock = threading.Lock()
        self.set_providers(providers, provider_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        names = _provider_names(providers, provider_options)
        self._providers = providers, provider_options
        wanted = [name for name in names[: names.index(CPU) if CPU in names else None] if name not in _ON_CPU]
        if wanted and original.has_devices() and set(wanted) & set(original.module().get_available_providers()):
            return self._hand_over(f"it has no {wanted[0]!r}")
        try:
            self._model = self._model or self._loaded()
        except errors.Error as cause:
            if not original.is_there():
                raise failures.at_load(cause) from cause
            return self._hand_over(cause)
        self._theirs = None
        if wanted:
            failures.warn(f"the provider {wanted[0]!r} is not available, so the model runs on the CPU")

    def _loaded(self) -> Compiled:
        options, policy = self._options, None
        if unhonoured := options.unhonoured():
            raise errors.UnsupportedError(f"stridewise cannot honour the session's {' and '.join(unhonoured)}")
        precision = options.pairs("add_session_config_entry").get(_PRECISION)
        if options.use_deterministic_compute or precision is not None:
            from stridewise.planning.policy import Policy

            policy = Policy(deterministic=options.use_deterministic_compute or None, float32_precision=precision)
        threads = min(options.intra_op_num_threads, host.usable_cpus())
        model = load_onnx(self._source, threads if threads > 0 else default_threads(), policy)
        for seed in _seeds:
            model.seed(seed)
        self._sizes = options.pairs("add_free_dimension_override_by_name")
        self._inputs, self._initializers = self._ports(model, "inputs"), self._ports(model, "initializers")
        self._outputs = self._ports(model, "outputs")
        for arg, port in zip(self._outputs, model.outputs, strict=True):
            arg.type = type_of(port.dtype) if arg.type == "tensor(undefined)" else arg.type
        self._names, self._places = [x.name for x in self._inputs], {y.name: n for n, y in enumerate(self._outputs)}
        self._overriding: dict[tuple[str, ...], Compiled] = {}
        return model

    def _ports(self, model: Compiled, side: str) -> list[NodeArg]:
        return [
            NodeArg(name, f"tensor({kind})", shape and [self._sizes.get(size, size) for size in shape])
            for name, kind, shape in model.declared[side]
        ]

    def _hand_over(self, why: object) -> None:
        with _errors_as_ours():
            make = original.module().InferenceSession
            self._theirs = make(self._source, _for_original(self._options), *self._providers, **self._more)
        self._model = None
        failures.warn(f"ONNX Runtime runs {self._model_path or 'this model'!r} in stridewise's place: {why}")

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("_theirs") is None or name.startswith("__"):
            raise AttributeError(f"stridewise.ort's InferenceSession has no {name!r}")
        return getattr(self._theirs, name)

    def __reduce__(self) -> Any:
        raise error("TypeError", "cannot pickle an InferenceSession")

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[np.ndarray]:
        """The outputs that are named, or all. A tiny model's call is mostly Python, so the usual case comes first."""
        model, arrays = self._model, []
        if model is not None and run_options is None and len(input_feed) == len(self._names) and not self._sizes:
            try:
                for name in self._names:
                    arrays.append(x := input_feed[name])
                    if type(x) is not np.ndarray:
                        break
                else:
                    if output_names is None:
                        return model._run(arrays)
                    if type(output_names) is list and output_names:
                        places = [self._places[name] for name in output_names]
                        return list(map(model._run(arrays).__getitem__, places))
            except errors.Error as cause:
                return self._after(cause, output_names, input_feed, run_options)
            except (KeyError, TypeError):
                pass
        return self._run(output_names, input_feed, run_options)

    def _run(self, names: Any, feed: Mapping[str, Any], options: Any) -> list[np.ndarray]:
        if (model := self._model) is None:
            with _errors_as_ours():
                feed = {name: x.numpy() if isinstance(x, OrtValue) else x for name, x in feed.items()}
                return self._theirs.run(names, feed, _for_original(options))
        if isinstance(names, str) or not isinstance(options, RunOptions | None):
            raise error("TypeError", "run: expected a list of names or None, a dictionary, and RunOptions or None")
        arrays = self._arrays(feed)
        if unknown := [name for name in names or () if name not in self._places]:
            raise error("InvalidArgument", f"Invalid output name:{unknown[0]!r}")
        try:
            if overridden := tuple(x.name for x in self._initializers if x.name in arrays):
                model = self._with(model, overridden)
            outputs = [] if options and options.terminate else model._run([arrays[x.name] for x in model.inputs])
        except errors.Error as cause:
            return self._after(cause, names, feed, options)
        if options and (options.terminate or not outputs):
            raise error("Fail", "Exiting due to terminate flag being set to true.")
        return [outputs[self._places[name]] for name in names] if names else outputs

    def _with(self, model: Compiled, overridden: tuple[str, ...]) -> Compiled:
        if (found := self._overriding.get(overridden)) is None:
            if len(self._overriding) >= _MOST_OVERRIDING:
                self._overriding = {}
            found = self._overriding[overridden] = model.overriding(overridden)
        return found

    def _after(self, cause: errors.Error, names: Any, feed: Mapping[str, Any], options: Any) -> list[np.ndarray]:
        """A call has failed. Where ranks or settings come with the call, only that shows what we cannot run."""
        self._arrays(feed)
        if (
            not (isinstance(cause, failures.REFUSALS) and original.is_there())
            or _stamp(self._model_path) != self._stamp
        ):
            raise failures.in_a_call(cause) from cause
        with self._lock:
            if self._model:
                self._hand_over(cause)
        return self._run(names, feed, options)

    def _arrays(self, feed: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Checked against what the model declares."""
        if not hasattr(feed, "keys"):
            raise error("TypeError AttributeError", f"run: expected a dictionary of inputs, not {type(feed).__name__}")
        if missing := [name for name in self._names if name not in feed]:
            raise error("ValueError", f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")
        ports = {x.name: x for x in self._inputs + self._initializers}
        if unknown := [name for name in feed if name not in ports and feed[name] is not None]:
            raise error("InvalidArgument", f"Invalid input name: {unknown[0]!r}")
        given = (name for name in feed if feed[name] is not None or name in self._names)
        return {name: _checked(feed[name], ports[name]) for name in given}

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`, where the error is "" if there is none."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as cause:
                outputs, message = [], str(cause)
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[OrtValue]:
        if self._theirs:
            with _errors_as_ours():
                return self._theirs.run_with_ort_values(output_names, input_dict_ort_values, _for_original(run_options))
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return self._theirs.io_binding() if self._theirs else IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, IOBinding):
            return self._theirs.run_with_iobinding(iobinding, _for_original(run_options))
        if not (names := list(iobinding.outputs)):
            raise error("RuntimeError", "Error in execution: At least one output should be requested.")
        try:
            outputs = self.run(names, iobinding.inputs, run_options)
        except errors.Error as cause:
            raise error("RuntimeError", f"Error in execution: {cause}") from cause
        iobinding.deliver(dict(zip(names, outputs, strict=True)))

    def get_inputs(self) -> list[NodeArg]:
        return self._theirs.get_inputs() if self._theirs else list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._theirs.get_outputs() if self._theirs else list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._theirs.get_overridable_initializers() if self._theirs else list(self._initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(model) if (model := self._model) else self._theirs.get_modelmeta()

    def get_providers(self) -> list[str]:
        return self._theirs.get_providers() if self._theirs else [CPU]

    def get_provider_options(self) -> dict[str, Any]:
        return self._theirs.get_provider_options() if self._theirs else {CPU: {}}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def end_profiling(self) -> str:
        return self._theirs.end_profiling() if self._theirs else ""

    def disable_fallback(self) -> None:
        """Between the real ONNX Runtime's providers."""
        self._more["enable_fallback"] = False
        if self._theirs:
            self._theirs.disable_fallback()

    def enable_fallback(self) -> None:
        self._more["enable_fallback"] = True
        if self._theirs:
            self._theirs.enable_fallback()


def _checked(x: Any, port: NodeArg) -> np.ndarray:
    """A list takes the input's type. An array must have it."""
    if isinstance(x, list):
        kind = port.type.removeprefix("tensor(").removesuffix(")")
        try:
            x = np.array(x, {"float": "float32", "bfloat16": "float32"}.get(kind, kind))
        except (ValueError, TypeError, OverflowError) as cause:
            raise error("RuntimeError", f"Could not create tensor from given input list: {cause}") from None
    x = x.numpy() if is_value(x) else x
    if not isinstance(x, np.ndarray):
        kinds = "Fail" if x is None else "RuntimeError"
        raise error(kinds, f"input {port.name!r} must be a NumPy array, a list or an OrtValue, but is {type(x)}")
    if (kind := type_of(x.dtype)) != port.type and (kind, port.type) != ("tensor(float)", "tensor(bfloat16)"):
        problem = f"Unexpected input data type. Actual: ({kind}) , expected: ({port.type}), for {port.name!r}"
    elif port._shape is not None and x.ndim != len(port._shape):
        problem = f"Invalid rank for input: {port.name!r} Got: {x.ndim} Expected: {len(port._shape)}"
    elif any(isinstance(a, int) and a != b for a, b in zip(port.shape, x.shape, strict=False)):
        problem = f"Got invalid dimensions for input: {port.name!r} Got: {list(x.shape)} Expected: {port.shape}"
    else:
        return x
    raise error("InvalidArgument", problem)
