"""Builds and imports the tests' own native modules: the emulator, and those under sanitizers."""

import fcntl
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import pybind11

ROOT = Path(__file__).resolve().parents[2]


def find_tool(name: str) -> str:
    """Prefers the running interpreter's copy, since its environment need not be activated."""
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if path is None:
        raise RuntimeError(f"the tests need {name}: run `{sys.executable} -m pip install {name}`")
    return path


def run(*command: str | Path) -> None:
    # A preloaded sanitizer would slow the compiler down.
    environment = os.environ | {"LD_PRELOAD": ""}
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        raise RuntimeError(f"a build for the tests failed:\n{done.stdout}")


def build(sanitize: bool = False, emulator: bool = True) -> Path:
    """Brings a module up to date and returns its path. Concurrent callers take turns."""
    folder = ROOT / "build" / (("emulator" if emulator else "cpu") + ("-sanitized" if sanitize else ""))
    folder.mkdir(parents=True, exist_ok=True)
    cmake = find_tool("cmake")
    options = {
        "LIPKERN_CUDA": "OFF",
        "LIPKERN_EMULATOR": emulator,
        "LIPKERN_SANITIZE": sanitize,
        "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count() or 1)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run(cmake, "-S", ROOT, "-B", folder, "-G", "Ninja", *(f"-D{k}={v}" for k, v in options.items()))
        run(cmake, "--build", folder, "--parallel", jobs)
    return folder / (("_emulated" if emulator else "_native") + sysconfig.get_config_var("EXT_SUFFIX"))


def import_file(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def load() -> ModuleType:
    """The module whose "cuda" back end runs on the CPU. `make sanitize` sets the variable."""
    return import_file("_emulated", build(sanitize=os.environ.get("LIPKERN_EMULATOR_SANITIZE") == "1"))
