"""Adapters for the libraries that keep their settings out of sight of a comparison of attributes.

Each takes the loaded library, in the caller, and yields a `LibrarySetting` for what may differ from its default. This
is the one place that uses these libraries' private names. Stored records name the functions that workers call.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from envherd._program import program_thread
from envherd._program.installed import is_installed
from envherd._program.modules import is_importable
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import Call, Sharing
from envherd._runtime.worker import logs
from envherd._runtime.worker.inherit.nodes import Payload
from envherd._runtime.worker.inherit.settings import Step

_CSV_LIMIT = 128 * 1024

# In a worker: whether this thread is running a module that the caller has run too.
is_repeating: Callable[[], bool] = bool


class LibrarySetting(NamedTuple):
    """A function and its arguments, for a worker to call once it has imported `after`. See `Step` for the rest."""

    label: str
    after: str
    call: tuple[Any, ...]
    variable: str = ""


def steps() -> tuple[dict[str, list[Step]], list[str]]:
    """In the caller: the steps by the module that they follow, and a sentence for each setting that is lost."""
    found: dict[str, list[Step]] = {}
    lost = []
    for library, adapter in _ADAPTERS:
        module = sys.modules.get(library)
        if module is None or not is_installed(getattr(module, "__file__", None) or "<frozen>"):
            continue
        settings: list[LibrarySetting] = []
        try:
            # Some libraries keep settings for each thread.
            program_thread.call(functools.partial(settings.extend, adapter(module)))
        except Exception as error:  # a release that the adapter does not know
            lost.append(f"Some settings of {library} could not be read ({error!r}).")
        for each in settings:
            packed = pickling.pack(each.call, each.label, Sharing(local=False))
            if packed.problem is None:
                found.setdefault(each.after, []).append(Step(each.label, Payload.of(packed), each.variable))
            else:
                lost.append(f"{each.label} cannot be pickled ({packed.problem}).")
    return found, lost


def own_objects() -> list[object]:
    """The objects that are carried by an adapter, or in another way, and so must not be compared as well."""
    places = (("matplotlib", "rcParams"), ("gymnasium", "registry"), ("jax", "config"))
    found = (getattr(sys.modules.get(module), "__dict__", {}).get(name) for module, name in places)
    return [each for each in found if each is not None]


def _find(module: str, name: str) -> Any:
    return functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))


def _call(module: str, name: str, *arguments: object, **keywords: object) -> None:
    _find(module, name)(*arguments, **keywords)


def _assign(module: str, name: str, value: object) -> None:
    holder, _, last = name.rpartition(".")
    setattr(_find(module, holder), last, value)


def _skip_repeats(owners: list[Any], name: str, is_carried: Callable[..., bool]) -> None:
    """Have a library's function ignore a module that registers, for the second time, what has been carried."""
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def once(*arguments: Any, **keywords: Any) -> Any:
        if is_repeating() and is_carried(*arguments, **keywords):
            return None
        return original(*arguments, **keywords)

    for owner in owners:
        setattr(owner, name, staticmethod(once) if isinstance(owner, type) else once)


# Python


def _python(_: Any) -> Iterator[LibrarySetting]:
    if sys.getrecursionlimit() != 1000:
        yield LibrarySetting("the recursion limit", "sys", (sys.setrecursionlimit, sys.getrecursionlimit()))


def _csv(csv: Any) -> Iterator[LibrarySetting]:
    if (limit := csv.field_size_limit()) != _CSV_LIMIT:
        yield LibrarySetting("csv's field size limit", "csv", (_call, "csv", "field_size_limit", limit))


def _decimal(decimal: Any) -> Iterator[LibrarySetting]:
    context = decimal.getcontext().copy()
    context.clear_flags()
    if repr(context) != repr(decimal.DefaultContext):
        yield LibrarySetting("the decimal context", "decimal", (_call, "decimal", "setcontext", context))


def _locale(locale: Any) -> Iterator[LibrarySetting]:
    if (name := locale.setlocale(locale.LC_NUMERIC)) != "C":
        yield LibrarySetting("the numeric locale", "sys", (_set_locale, name))


def _set_locale(name: str) -> None:
    import locale

    with contextlib.suppress(locale.Error):  # another machine may lack it
        locale.setlocale(locale.LC_NUMERIC, name)


# NumPy, pandas, torch, JAX, MuJoCo and Matplotlib

_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY_PRINTING = {
    **{"edgeitems": 3, "threshold": 1000, "floatmode": "maxprec", "precision": 8, "suppress": False},
    **{"linewidth": 75, "nanstr": "nan", "infstr": "inf", "sign": "-", "legacy": False},
}


def _numpy(np: Any) -> Iterator[LibrarySetting]:
    for getter, setter, defaults in (
        (np.geterr, "seterr", _NUMPY_ERRORS),
        (np.get_printoptions, "set_printoptions", _NUMPY_PRINTING),
    ):
        if changed := {name: value for name, value in getter().items() if value != defaults.get(name)}:
            yield LibrarySetting(f"numpy.{setter}", "numpy", (functools.partial(_call, "numpy", setter, **changed),))
    if np.geterrcall() is not None:
        yield LibrarySetting("numpy.seterrcall", "numpy", (np.seterrcall, np.geterrcall()))


def _pandas(_: Any) -> Iterator[LibrarySetting]:
    config = sys.modules["pandas._config.config"]
    for name, option in config._registered_options.items():
        # `get_option` would warn of each that is deprecated.
        value = functools.reduce(dict.__getitem__, name.split("."), config._global_config)
        if value != option.defval:
            yield LibrarySetting(f"pandas' option {name}", "pandas", (_call, "pandas", "set_option", name, value))


# Attributes. To set one may set those after it too, so the older and the broader switches come first.
_TORCH_SWITCHES = (
    "backends.cudnn.enabled",
    "backends.cudnn.deterministic",
    "backends.cudnn.benchmark",
    "backends.cudnn.allow_tf32",
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.mkldnn.allow_tf32",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.fp32_precision",
    "backends.mkldnn.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
    "backends.mkldnn.rnn.fp32_precision",
    "distributions.Distribution._validate_args",
)


def _torch(torch: Any) -> Iterator[LibrarySetting]:
    def by_call(name: str, *arguments: object, **keywords: object) -> LibrarySetting:
        return LibrarySetting(
            f"torch.{name}", "torch", (functools.partial(_call, "torch", name, *arguments, **keywords),)
        )

    if torch.get_default_dtype() != torch.float32:
        yield by_call("set_default_dtype", torch.get_default_dtype())
    if torch.are_deterministic_algorithms_enabled():
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        yield by_call("use_deterministic_algorithms", True, warn_only=warn_only)
    if not torch.is_grad_enabled():
        yield by_call("set_grad_enabled", False)
    # `get_default_device` would start CUDA, to learn the device's index.
    if context := getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None):
        yield by_call("set_default_device", str(context.device))
    with contextlib.suppress(RuntimeError):  # as in `_torch_switch`
        if torch.get_float32_matmul_precision() != "highest":
            yield by_call("set_float32_matmul_precision", torch.get_float32_matmul_precision())
    yield LibrarySetting("", "torch", (_set_torch_switches, {name: _torch_switch(name) for name in _TORCH_SWITCHES}))


def _torch_switch(name: str) -> Any:
    """An older getter raises once a newer switch has been used, and an older release lacks the newer switches."""
    with contextlib.suppress(RuntimeError, AttributeError):
        return _find("torch", name)
    return None


def _set_torch_switches(values: dict[str, Any]) -> None:
    """Only those that differ by their turn: torch refuses to read an older switch after a newer one has been set."""
    for name, value in values.items():
        if value is not None and _torch_switch(name) != value:
            _assign("torch", name, value)


def _set_cudnn(deterministic: bool, benchmark: bool) -> None:
    """Only stored records call this."""
    _assign("torch", "backends.cudnn.deterministic", deterministic)
    _assign("torch", "backends.cudnn.benchmark", benchmark)


def _jax(jax: Any) -> Iterator[LibrarySetting]:
    """JAX does not keep its defaults, so each value is sent. One such as a device belongs to the caller's process."""
    for name, value in jax.config.values.items():
        if type(value) in pickling.ATOMS or isinstance(value, enum.Enum):
            yield LibrarySetting("", "jax", (_set_jax_option, name, value), variable=name.upper())


def _set_jax_option(name: str, value: object) -> None:
    """A module that the worker has not imported may define the option."""
    config = sys.modules["jax"].config
    if config.values.get(name, value) != value:
        config.update(name, value)


def _mujoco(mujoco: Any) -> Iterator[LibrarySetting]:
    """The callbacks, such as `mjcb_control`, which MuJoCo keeps for the whole process."""
    for getter in vars(mujoco).copy():
        if getter.startswith("get_mjcb_") and callable(callback := getattr(mujoco, getter)()):
            name = getter.removeprefix("get_")
            yield LibrarySetting(f"MuJoCo's {name}", "mujoco", (_call, "mujoco", f"set_{name}", callback))


def _matplotlib(matplotlib: Any) -> Iterator[LibrarySetting]:
    """Not the back end of a notebook or a window, which belongs to the caller's process."""
    defaults = dict(dict.items(matplotlib.rcParamsOrig))
    for key, value in list(dict.items(matplotlib.rcParams)):
        is_the_callers = key == "interactive" or (key == "backend" and str(value).lower() not in _FILE_BACKENDS)
        if value != defaults.get(key) and not is_the_callers:
            call = _call, "matplotlib", "rcParams.update", {key: value}
            yield LibrarySetting(
                f"rcParams[{key!r}]", "matplotlib", call, variable="MPLBACKEND" if key == "backend" else ""
            )


_FILE_BACKENDS = ("agg", "pdf", "svg", "ps")


# absl


def _absl(flags: Any) -> Iterator[LibrarySetting]:
    """A flag at its default is sent too, quietly: a worker may read it and never import the module that defines it."""
    if flags.FLAGS.is_parsed():
        yield LibrarySetting("", "absl.flags", (_set_flags, {}, True))
    own = {flag.name for home, found in flags.FLAGS.flags_by_module_dict().items() for flag in found if _is_absl(home)}
    for name in list(flags.FLAGS):
        flag = flags.FLAGS[name]
        is_default = flag.using_default_value
        if not (is_default and flag.name in own):
            yield LibrarySetting(
                "" if is_default else f"the flag --{name}", "absl.flags", (_set_flags, {name: flag.value})
            )


def _is_absl(module: str) -> bool:
    return module.partition(".")[0] == "absl"


def _set_flags(values: dict[str, Any], parsed: bool = False) -> None:
    """A flag that the script defined gets a stand-in. So does one whose module comes later, which keeps its value."""
    flags = sys.modules["absl.flags"]
    for name, value in values.items():
        if name not in flags.FLAGS:
            flags.FLAGS[name] = flags.Flag(
                flags.ArgumentParser(), flags.ArgumentSerializer(), name, None, "", allow_override=True
            )
        flags.FLAGS[name].value = value
        flags.FLAGS[name].using_default_value = False
    if parsed:
        flags.FLAGS.mark_as_parsed()


# gin


def _gin(gin: Any) -> Iterator[LibrarySetting]:
    config = gin.config
    constants = {name: value for name, value in config._CONSTANTS.items() if name != "gin.REQUIRED"}
    bound = {(*key, name) for key, bindings in config._CONFIG.items() for name in bindings}
    if constants or bound:
        yield LibrarySetting("", "gin", (_skip_repeats_in_gin, set(constants), bound))
    for name, value in constants.items():
        yield LibrarySetting(
            f"gin's constant {name}", _importable_home(type(value), "gin"), (_set_gin_constant, name, value)
        )
    for (scope, selector), bindings in config._CONFIG.items():
        home = _importable_home(config._REGISTRY[selector].wrapped, "gin") if selector in config._REGISTRY else "gin"
        for name, value in bindings.items():
            sent = _with_gin_references(config, value)
            # A plain value is there from the start, for a module that calls its own configurable as it loads.
            after = "gin" if _is_literal(value) else home
            yield LibrarySetting(f"gin's {selector}.{name}", after, (_bind_gin, scope, selector, name, sent))


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) in (list, tuple) else type(value) in pickling.ATOMS


def _skip_repeats_in_gin(constants: Collection[str], bound: Collection[tuple[str, str, str]]) -> None:
    gin = sys.modules["gin"]

    def is_bound(binding_key: Any, value: Any) -> bool:
        key = gin.config.ParsedBindingKey.parse(binding_key)
        known = key.scope, key.complete_selector, key.arg_name
        return known in bound and key.arg_name in gin.config._CONFIG.get(known[:2], ())

    def is_constant(name: str, value: Any) -> bool:
        return name in constants and name in gin.config._CONSTANTS

    _skip_repeats([gin.config, gin], "constant", is_constant)
    _skip_repeats([gin.config, gin], "bind_parameter", is_bound)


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


# OmegaConf and Hydra


def _omegaconf(omegaconf: Any) -> Iterator[LibrarySetting]:
    every = omegaconf.basecontainer.BaseContainer._resolvers
    resolvers = {name: resolver for name, resolver in every.items() if not name.startswith("oc.")}
    if resolvers:
        yield LibrarySetting("", "omegaconf", (_skip_repeats_in_omegaconf, set(resolvers)))
    for name, resolver in resolvers.items():
        yield LibrarySetting(f"the resolver {name}", "omegaconf", (_set_resolver, name, resolver))


def _skip_repeats_in_omegaconf(names: Collection[str]) -> None:
    owner = sys.modules["omegaconf"].OmegaConf

    def is_carried(name: str, *_: object, **__: object) -> bool:
        return name in names and owner.has_resolver(name)

    for method in ("register_new_resolver", "register_resolver", "legacy_register_resolver"):
        if hasattr(owner, method):
            _skip_repeats([owner], method, is_carried)


def _set_resolver(name: str, resolver: Any) -> None:
    sys.modules["omegaconf"].basecontainer.BaseContainer._resolvers[name] = resolver


def _hydra(module: Any) -> Iterator[LibrarySetting]:
    if module.HydraConfig.initialized():
        yield LibrarySetting("HydraConfig", module.__name__, (_set_hydra_config, module.HydraConfig.instance().cfg))


def _set_hydra_config(config: Any) -> None:
    sys.modules["hydra.core.hydra_config"].HydraConfig.instance().cfg = config


# loguru


def _loguru(loguru: Any) -> Iterator[LibrarySetting]:
    core = loguru.logger._core
    levels = [tuple(level) for level in core.levels.values()]
    yield LibrarySetting("", "loguru", (logs.forward_loguru, core.min_level, levels, list(core.activation_list)))
    yield LibrarySetting("", "loguru", (_skip_repeats_in_loguru,))


def _skip_repeats_in_loguru() -> None:
    """The caller has the sinks and levels that a module sets up, and the worker's records go to those."""
    logger = sys.modules["loguru"].logger
    cls = type(logger)
    originals = {name: getattr(cls, name) for name in ("add", "remove", "level", "enable", "disable")}

    def skipping(name: str) -> Callable[..., Any]:
        @functools.wraps(originals[name])
        def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if not is_repeating():
                return originals[name](self, *arguments, **keywords)
            if name == "add":  # the module gets an id that it can remove later
                return originals[name](self, lambda message: None, level=sys.maxsize)
            if name == "level":
                return originals[name](self, keywords.get("name") or arguments[0])
            return None

        return method

    for name in originals:
        setattr(cls, name, skipping(name))


_ADAPTERS: list[tuple[str, Callable[[Any], Iterator[LibrarySetting]]]] = [
    ("sys", _python),
    ("csv", _csv),
    ("decimal", _decimal),
    ("locale", _locale),
    ("numpy", _numpy),
    ("pandas", _pandas),
    ("torch", _torch),
    ("jax", _jax),
    ("mujoco", _mujoco),
    ("matplotlib", _matplotlib),
    ("absl.flags", _absl),
    ("gin", _gin),
    ("omegaconf", _omegaconf),
    ("hydra.core.hydra_config", _hydra),
    ("loguru", _loguru),
]
