"""Builds and imports the native module whose "cuda" back end runs on the CPU."""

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
        raise RuntimeError(f"the emulator needs {name}: run `{sys.executable} -m pip install {name}`")
    return path


def run(*command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"the emulator's build failed:\n{done.stdout}")


def build(sanitize: bool) -> Path:
    """Brings the module up to date and returns its path. Concurrent callers take turns."""
    folder = ROOT / "build" / ("emulator-sanitized" if sanitize else "emulator")
    folder.mkdir(parents=True, exist_ok=True)
    cmake = find_tool("cmake")
    options = {
        "LIPKERN_EMULATOR": "ON",
        "LIPKERN_SANITIZE": "ON" if sanitize else "OFF",
        "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count() or 1)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run(cmake, "-S", ROOT, "-B", folder, "-G", "Ninja", *(f"-D{k}={v}" for k, v in options.items()))
        run(cmake, "--build", folder, "--parallel", jobs)
    return folder / f"_emulated{sysconfig.get_config_var('EXT_SUFFIX')}"


@functools.cache
def load() -> ModuleType:
    """The emulated module. LIPKERN_EMULATOR_SANITIZE=1 selects the build that docs/cuda.md describes."""
    path = build(sanitize=os.environ.get("LIPKERN_EMULATOR_SANITIZE") == "1")
    spec = importlib.util.spec_from_file_location("_emulated", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
