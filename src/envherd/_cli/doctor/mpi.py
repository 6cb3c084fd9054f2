"""Whether `mpirun` and mpi4py belong to the same MPI. envherd needs neither, but programs that move to it do."""

from __future__ import annotations

import importlib
import importlib.util
import re
import shutil
import subprocess

from envherd._cli.finding import Finding
from envherd._cli.sandbox import SandboxError, doing, isolated
from envherd.errors import WorkerError

_TIMEOUT = 30
# How each MPI announces itself, and the family within which launchers and libraries mix.
_VENDORS = (
    ("Open MPI", r"Open MPI|OpenRTE|PRRTE", "open"),
    ("Intel MPI", r"Intel\(R\) MPI", "mpich"),
    ("MVAPICH", r"MVAPICH", "mpich"),
    ("MPICH", r"MPICH|HYDRA", "mpich"),
    ("Microsoft MPI", r"Microsoft MPI", "microsoft"),
)


def _identify(banner: str) -> tuple[str, str | None]:
    """The name and version in a banner, and what must be equal in a launcher and a library."""
    for name, pattern, family in _VENDORS:
        if found := re.search(rf"(?:{pattern})(?:\D*(\d+)([.\d]*\d)?)?", banner):
            major = found[1] or ""
            rest = found[2] or ""
            return f"{name} {major}{rest}".strip(), family + major * (family == "open")
    return "an MPI that is not known here", None


def _launcher_banner(launcher: str) -> str:
    doing("`mpirun --version`")
    done = subprocess.run([launcher, "--version"], capture_output=True, stdin=subprocess.DEVNULL)
    return (done.stdout + done.stderr).decode(errors="replace")


def _library_banner() -> str:
    doing("the import of mpi4py")
    importlib.import_module("mpi4py").rc.initialize = False  # MPI_Init may abort, and is not needed for this
    return str(importlib.import_module("mpi4py.MPI").Get_library_version())


def finding() -> Finding:
    if importlib.util.find_spec("mpi4py") is None:
        return Finding("mpi", "ok", "mpi4py is not installed, and envherd does not need it.")
    fix = "Take mpirun and mpi4py from one source, such as `conda install -c conda-forge mpi4py openmpi`."
    fix += " envherd itself needs neither."
    launcher = shutil.which("mpirun") or shutil.which("mpiexec")
    try:
        library, library_family = _identify(isolated(_TIMEOUT, _library_banner))
        if launcher is None:
            return Finding("mpi", "warning", f"mpi4py uses {library}, but there is no mpirun on PATH.", fix)
        name, family = _identify(isolated(_TIMEOUT, _launcher_banner, launcher))
    except (SandboxError, WorkerError) as error:
        return Finding(
            "mpi",
            "warning",
            f"A look at MPI {'' if isinstance(error, SandboxError) else 'failed: '}{str(error).splitlines()[0]}",
            fix,
        )
    text = f"mpirun is from {name}, and mpi4py uses {library}."
    if None not in (family, library_family) and family != library_family:
        return Finding("mpi", "warning", f"{text} They do not match: each rank would abort, or run alone.", fix)
    return Finding("mpi", "ok", text)
