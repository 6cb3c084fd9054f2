"""Adapters for the libraries that keep their settings out of sight of a comparison of attributes.

Each takes the loaded library, in the caller, and yields steps for a worker: the module after whose import a function is
to be called, the function, and its arguments. This is the one place that uses these libraries' private names.
"""

from __future__ import annotations

import contextlib
import decimal
import functools
import importlib
import locale
import sys
from collections.abc import Callable, Iterator
from typing import Any

from envherd._runtime.serialization.importable import is_importable
from envherd._runtime.serialization.sharing import Call
from envherd._runtime.worker import logs

Steps = Iterator[tuple[Any, ...]]


def _call(module: str, name: str, *arguments: object, **keywords: object) -> None:
    functools.reduce(getattr, name.split("."), importlib.import_module(module))(*arguments, **keywords)  # type: ignore[operator]


def _python(_: Any) -> Steps:
    yield "sys", sys.setrecursionlimit, sys.getrecursionlimit()
    yield "sys", decimal.setcontext, decimal.getcontext()
    yield "sys", _set_locale, locale.setlocale(locale.LC_NUMERIC)


def _set_locale(name: str) -> None:
    with contextlib.suppress(locale.Error):  # another machine may lack it
        locale.setlocale(locale.LC_NUMERIC, name)


def _numpy(np: Any) -> Steps:
    yield "numpy", functools.partial(_call, "numpy", "seterr", **np.geterr())
    yield "numpy", np.seterrcall, np.geterrcall()
    yield "numpy", functools.partial(_call, "numpy", "set_printoptions", **np.get_printoptions())


def _torch(torch: Any) -> Steps:
    yield "torch", torch.set_default_dtype, torch.get_default_dtype()
    if torch.get_float32_matmul_precision() != "highest":
        yield "torch", torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
    if torch.are_deterministic_algorithms_enabled():
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        yield "torch", functools.partial(torch.use_deterministic_algorithms, True, warn_only=warn_only)
    if not torch.is_grad_enabled():
        yield "torch", torch.set_grad_enabled, False
    yield "torch", _set_cudnn, torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark
    if not torch.distributions.Distribution._validate_args:
        yield "torch", _call, "torch", "distributions.Distribution.set_default_validate_args", False


def _set_cudnn(deterministic: bool, benchmark: bool) -> None:
    cudnn = sys.modules["torch"].backends.cudnn
    cudnn.deterministic, cudnn.benchmark = deterministic, benchmark


def _jax(jax: Any) -> Steps:
    for name in (
        "enable_x64",
        "platforms",
        "default_matmul_precision",
        "debug_nans",
        "disable_jit",
        "default_prng_impl",
    ):
        if f"jax_{name}" in jax.config.values:
            yield "jax", _call, "jax", "config.update", f"jax_{name}", jax.config.values[f"jax_{name}"]


def _matplotlib(matplotlib: Any) -> Steps:
    """Not the back end of a notebook or a window, which belongs to the caller's process."""
    ours, theirs = dict(dict.items(matplotlib.rcParams)), dict(dict.items(matplotlib.rcParamsOrig))
    changed = {key: value for key, value in ours.items() if key != "interactive" and value != theirs.get(key)}
    if str(changed.get("backend")).lower() not in ("agg", "pdf", "svg", "ps"):
        changed.pop("backend", None)
    yield "matplotlib", _call, "matplotlib", "rcParams.update", changed


def _absl(flags: Any) -> Steps:
    values = {name: flags.FLAGS[name].value for name in flags.FLAGS}
    yield "absl.flags", _set_flags, {}, flags.FLAGS.is_parsed()
    for name, value in values.items():
        yield "absl.flags", _set_flags, {name: value}, False


def _set_flags(values: dict[str, Any], parsed: bool) -> None:
    """A flag that the script defined gets a stand-in. So does one whose module comes later, which keeps its value."""
    flags = sys.modules["absl.flags"]
    for name, value in values.items():
        if name not in flags.FLAGS:
            flags.FLAGS[name] = flags.Flag(
                flags.ArgumentParser(), flags.ArgumentSerializer(), name, None, "", allow_override=True
            )
        flags.FLAGS[name].value, flags.FLAGS[name].using_default_value = value, False
    if parsed:
        flags.FLAGS.mark_as_parsed()


def _gin(gin: Any) -> Steps:
    config = gin.config
    for name, value in config._CONSTANTS.items():
        if name != "gin.REQUIRED":
            yield _importable_home(type(value), "gin"), _set_gin_constant, name, value
    for (scope, selector), bindings in config._CONFIG.items():
        home = _importable_home(config._REGISTRY[selector].wrapped, "gin") if selector in config._REGISTRY else "gin"
        for name, value in bindings.items():
            yield home, _bind_gin, scope, selector, name, _with_gin_references(config, value)


def _importable_home(thing: Any, otherwise: str) -> str:
    module = sys.modules.get(getattr(thing, "__module__", ""))
    return module.__name__ if module and is_importable(module) and module.__name__ != "builtins" else otherwise


def _with_gin_references(config: Any, value: Any) -> Any:
    if isinstance(value, config.ConfigurableReference):
        target = value.configurable
        home = _importable_home(target.wrapped, "")
        registration = Call(importlib.import_module, home) if home else None
        return Call(_gin_reference, value.scoped_selector, value.evaluate, registration, target)
    if type(value) is dict:
        return {key: _with_gin_references(config, part) for key, part in value.items()}
    return type(value)(_with_gin_references(config, part) for part in value) if type(value) in (list, tuple) else value


def _gin_reference(scoped_selector: str, evaluate: bool, imported: object, target: Any) -> Any:
    config = importlib.import_module("gin.config")
    if target.selector not in config._REGISTRY:  # the script registered it
        config._REGISTRY[target.selector] = target
    return config.ConfigurableReference(scoped_selector, evaluate)


def _bind_gin(scope: str, selector: str, name: str, value: Any) -> None:
    importlib.import_module("gin.config")._CONFIG.setdefault((scope, selector), {})[name] = value


def _set_gin_constant(name: str, value: Any) -> None:
    constants = importlib.import_module("gin.config")._CONSTANTS
    if name not in constants:
        constants[name] = value


def _omegaconf(omegaconf: Any) -> Steps:
    for name, resolver in omegaconf.basecontainer.BaseContainer._resolvers.items():
        if not name.startswith("oc."):
            yield "omegaconf", _set_resolver, name, resolver


def _set_resolver(name: str, resolver: Any) -> None:
    sys.modules["omegaconf"].basecontainer.BaseContainer._resolvers.setdefault(name, resolver)


def _hydra(module: Any) -> Steps:
    if module.HydraConfig.initialized():
        yield module.__name__, _set_hydra_config, module.HydraConfig.instance().cfg


def _set_hydra_config(config: Any) -> None:
    sys.modules["hydra.core.hydra_config"].HydraConfig.instance().cfg = config


def _loguru(loguru: Any) -> Steps:
    core = loguru.logger._core
    levels = [tuple(level) for level in core.levels.values()]
    yield "loguru", logs.forward_loguru, core.min_level, levels, list(core.activation_list)


ADAPTERS: dict[str, Callable[[Any], Steps]] = {
    "sys": _python,
    "numpy": _numpy,
    "torch": _torch,
    "jax": _jax,
    "matplotlib": _matplotlib,
    "absl.flags": _absl,
    "gin": _gin,
    "omegaconf": _omegaconf,
    "hydra.core.hydra_config": _hydra,
    "loguru": _loguru,
}
