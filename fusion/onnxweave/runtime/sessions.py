"""ONNX Runtime sessions for fused models."""

from __future__ import annotations

import ctypes
import os
import re
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeAlias
from weakref import WeakSet

from onnxweave.cuda import ort_build
from onnxweave.cuda.driver import SYSTEM_DRIVER, gpu_obstacle, local_gpu
from onnxweave.cuda.libraries import CUDNN, driver_mismatch, load_libraries, opens, toolkit
from onnxweave.errors import Error, InvalidInput, Unsupported
from onnxweave.layout import model_file
from onnxweave.runtime.flags import Card, Flag
from onnxweave.runtime.format import MAX_FUNCTIONS
from onnxweave.runtime.library import library_path
from onnxweave.runtime.ort import ort
from onnxweave.runtime.priorities import Claim, ScheduledSession, Seat
from onnxweave.runtime.switches import is_on

Model: TypeAlias = str | os.PathLike[str] | bytes
_Provider: TypeAlias = str | tuple[str, dict[str, Any]]

DEVICES = ("auto", "cuda", "emulator", "cpu")
CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"

_DRIVER_SETTING = "onnxweave.driver"
_FLAG_SETTING = "onnxweave.flag"
_FUNCTIONS_SETTING = "onnxweave.functions"
_TF32_SETTING = "onnxweave.use_tf32"
_ERRORS_ONLY = 3
# The status of a file that is no model differs between releases of ORT.
_BAD_INPUT_SIGNS = ("INVALID_", "NO_MODEL", "Load model from", "Failed to load model")
_GPU_REFUSAL = re.compile(r"(CUDA|CUBLAS|CUDNN) failure \d+:[^;]*")  # As ORT's cuda_call.cc has it.
_NO_GPU = "no NVIDIA GPU with a driver was found"
_OTHER_DEVICE = "these sess_options were used for another device: pass new ones"

# Options that hold our library. ORT can neither take it out again nor accept it twice.
_registered: WeakSet[ort.SessionOptions] = WeakSet()


class _NoCuda(Unsupported):
    def __init__(self, reason: str) -> None:
        super().__init__(f'cannot run on CUDA (device="cpu" needs no GPU): {reason}')
        self.reason = reason


def session(
    model: Model,
    device: str = "auto",
    *,
    sess_options: ort.SessionOptions | None = None,
    provider_options: Mapping[str, Any] | None = None,
    priority: int | None = None,
    share: float | None = None,
    sms: int | None = None,
) -> ort.InferenceSession:
    """An ONNX Runtime session for a fused model, given as a file, a folder or bytes.

    The `device` `cuda` runs the fused kernels on the GPU, and raises `Unsupported` where ORT would
    fall back to the CPU. `emulator` runs them in the emulator, and `cpu` runs the operators that
    they replaced. `auto` is `cuda` if that is usable, and otherwise `cpu` with a warning.

    `provider_options` are the CUDA provider's, such as `device_id`. The emulator follows only their
    `use_tf32`, which is off there unless it is given. `cuda` and `emulator` register our library in
    `sess_options`, which then serve only that device.

    Among the sessions of this process that have a `priority`, a run of a higher one takes the GPU
    from the others, or just `sms` of its multiprocessors. Among equals the shortest run goes first,
    or they take turns in proportion to their `share`. These have no effect on `cpu`.
    """
    _check_device(device)
    claim = Claim.of(priority, share, sms)
    if device == "emulator":
        driver = _driver("emulator")
        seat = Seat(claim, driver) if claim else None
        if (tf32 := (provider_options or {}).get("use_tf32")) is not None:
            sess_options = with_tf32(sess_options, is_on("use_tf32", tf32))
        return _open_fused(model, sess_options, CPU_PROVIDER, driver, seat)
    if device != "cpu":
        try:
            return _cuda_session(model, sess_options, provider_options or {}, claim)
        except _NoCuda as error:
            if device == "cuda":
                raise
            warnings.warn(f"running unfused on the CPU: {error.reason}", stacklevel=2)
    if sess_options in _registered:
        raise InvalidInput(_OTHER_DEVICE)
    return _open(model, sess_options, CPU_PROVIDER)


def session_options(device: str = "auto") -> ort.SessionOptions:
    """Options with our library, for a framework that opens the sessions itself.

    `device` is as for `session`. The framework picks the provider: CUDA's for `cuda`, and the CPU's
    for `emulator`. Without a usable GPU, `auto` warns and registers nothing. No GPU's memory is
    taken here, since the framework picks the GPU too.
    """
    _check_device(device)
    if device == "emulator":
        return _with_library(None, _driver("emulator"))
    if device != "cpu":
        if not (reason := _missing_gpu() or _missing_provider(CUDA_PROVIDER)):
            load_libraries()
            return _with_library(None, "")
        if device == "cuda":
            raise _NoCuda(reason)
        warnings.warn(f"the model will run unfused: {reason}", stacklevel=2)
    return ort.SessionOptions()


def device_session(
    model: Model,
    device: Literal["emulator", "gpu"],
    sess_options: ort.SessionOptions | None = None,
    flag: int | None = None,
    functions: int = MAX_FUNCTIONS,
) -> ort.InferenceSession:
    """A session on the CPU provider whose fused calls run on `device`, between copies.

    With `flag`, preemptible kernels run in that form, under a flag that keeps this value.
    It opens sooner if told that the model calls only the first few `functions`.
    """
    driver = _driver(device)
    if functions < MAX_FUNCTIONS:
        sess_options = sess_options or ort.SessionOptions()
        sess_options.add_session_config_entry(_FUNCTIONS_SETTING, str(functions))
    fixed = None if flag is None else _fixed_flag(driver, flag)
    return _open(model, _with_library(sess_options, driver, fixed), CPU_PROVIDER)


def with_tf32(options: ort.SessionOptions | None, is_allowed: bool) -> ort.SessionOptions:
    """For the CPU provider. Without this, fused calls multiply in true fp32, as it does itself."""
    options = options or ort.SessionOptions()
    if (_setting(options, _TF32_SETTING) == "1") != is_allowed:
        options.add_session_config_entry(_TF32_SETTING, str(int(is_allowed)))
    return options


def _check_device(device: str) -> None:
    if device not in DEVICES:
        raise InvalidInput(f"unknown device {device!r}: choose one of {', '.join(DEVICES)}")


def _missing_gpu(ordinal: int = 0) -> str:
    """A damaged ONNX Runtime is named here too, or it would show only once there is a GPU."""
    cause = gpu_obstacle(ordinal) or ("" if local_gpu() else _NO_GPU)
    return cause and ". Also, ".join(filter(None, [cause, ort_build.ort_damage()]))


def _missing_provider(name: str) -> str:
    if name in ort.get_available_providers():
        return driver_mismatch()
    return ort_build.ort_damage() or f"this ONNX Runtime has no {name} (onnxruntime-gpu has)"


def _driver(device: Literal["emulator", "gpu"]) -> str:
    """Empty for the system's."""
    if device == "gpu":
        return ""
    from onnxweave.emulator import driver_library  # LLVM is slow to load.

    return str(driver_library())


@cache
def _fixed_flag(driver: str, value: int) -> Flag:
    flag = Card(ctypes.CDLL(driver or SYSTEM_DRIVER)).new_flag()
    flag.set(value)
    return flag


def _cuda_session(
    model: Model,
    options: ort.SessionOptions | None,
    provider_options: Mapping[str, Any],
    claim: Claim | None,
) -> ort.InferenceSession:
    settings = dict(provider_options)
    if not (ordinal := str(settings.get("device_id", 0))).isdecimal():
        raise InvalidInput(f"device_id must be a GPU's number, not {ordinal!r}")
    if obstacle := _missing_gpu(int(ordinal)) or provider_obstacle(CUDA_PROVIDER, settings):
        raise _NoCuda(obstacle)
    seat = Seat(claim, "", int(ordinal)) if claim else None
    if seat and "user_compute_stream" not in settings and (stream := seat.urgent_stream()):
        settings["user_compute_stream"] = str(stream)
    return _open_fused(model, options, (CUDA_PROVIDER, settings), "", seat)


def _open_fused(
    model: Model,
    options: ort.SessionOptions | None,
    provider: _Provider,
    driver: str,
    seat: Seat | None,
) -> ort.InferenceSession:
    if seat is None:
        return _open(model, _with_library(options, driver), provider)
    with seat.scheduler.loading():
        opened = _open(model, _with_library(options, driver, seat.flag), provider, ScheduledSession)
    opened.seat = seat
    return opened


def provider_obstacle(name: str = CUDA_PROVIDER, options: Mapping[str, Any] | None = None) -> str:
    """Why a provider for the GPU would not work, or nothing. ORT would move quietly to the CPU."""
    options = dict(options or {})
    if missing_provider := _missing_provider(name):
        return missing_provider
    load_libraries()
    try:
        loaded = _takes_a_model(name, options)
    except Error as error:
        if found := _GPU_REFUSAL.search(str(error)):
            return f"ONNX Runtime's CUDA provider could not use the GPU: {found[0].strip()}"
        raise
    needed = [] if loaded else [*toolkit().linked]
    needed += [CUDNN] * (str(options.get("enable_cudnn")).lower() not in ("0", "false"))
    if missing := [library for library in dict.fromkeys(needed) if not opens(library)]:
        return (
            f"ONNX Runtime's CUDA provider needs {', '.join(missing)}."
            f" To get them, run: {toolkit().install_command}"
        )
    return "" if loaded else f"ONNX Runtime's {name} did not load"


def _takes_a_model(name: str, provider_options: dict[str, Any]) -> bool:
    """Finding out on an empty model leaves the caller's options fit for the CPU."""
    import onnx.parser

    text = '<ir_version: 8, opset_import: ["": 13]> g (float x) => (float y) { y = Identity(x) }'
    options = ort.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    model = onnx.parser.parse_model(text).SerializeToString()
    return name in _open(model, options, (name, provider_options)).get_providers()


def _with_library(
    options: ort.SessionOptions | None, driver: str, flag: Flag | None = None
) -> ort.SessionOptions:
    options = options or ort.SessionOptions()
    if (chosen := _setting(options, _DRIVER_SETTING)) != driver:
        if chosen or options in _registered:
            raise InvalidInput(_OTHER_DEVICE)
        options.add_session_config_entry(_DRIVER_SETTING, driver)
    address = str(flag.address) if flag else ""
    if _setting(options, _FLAG_SETTING) != address:  # A session has copied any earlier one.
        options.add_session_config_entry(_FLAG_SETTING, address)
    if options not in _registered:
        options.register_custom_ops_library(str(library_path()))
        _registered.add(options)
    return options


def _setting(options: ort.SessionOptions, name: str) -> str:
    try:
        return str(options.get_session_config_entry(name))
    except RuntimeError:
        return ""


def _open(
    model: Model,
    options: ort.SessionOptions | None,
    provider: _Provider,
    kind: type[ort.InferenceSession] | None = None,
) -> ort.InferenceSession:
    source = model if isinstance(model, bytes) else str(model_file(Path(model)))
    if isinstance(source, str) and not Path(source).is_file():
        raise InvalidInput(f"there is no model file at {source}")
    if not source:
        raise InvalidInput("the model is empty")
    try:
        # With fallback on, ORT would answer a failure by moving quietly to the CPU.
        return (kind or ort.InferenceSession)(source, options, [provider], enable_fallback=False)
    except Exception as error:  # ORT's errors share no narrower base.
        raise _explained(str(error).strip()) from None


def _explained(message: str) -> Error:
    _, ours, cause = message.partition("onnxweave: ")
    if cause.startswith("the fused model is damaged"):
        return InvalidInput(cause)
    if cause.startswith(("the fused model has format version", "no usable CUDA driver")):
        return Unsupported(cause)
    if ours:
        return Error(cause)
    if "Domain already set in registry" in message:
        return InvalidInput("sess_options hold onnxweave's library already: do not register it")
    is_bad_input = any(sign in message for sign in _BAD_INPUT_SIGNS)
    return (InvalidInput if is_bad_input else Error)(
        f"ONNX Runtime cannot open the model: {message}"
    )
