"""The pytest plugin of `make sanitize`: the CPU kernels and bindings come from a build with sanitizers."""

import sys

import torch  # noqa: F401  (the kernels look for its thread pool as they load)

from python_tests.emulator import build

MODULE = sys.modules["lipkern._native"] = build.import_file(
    "lipkern._native", build.build(sanitize=True, emulator=False)
)


def pytest_sessionstart():
    from lipkern._kernels import library

    assert library.module is MODULE, "lipkern was imported before this plugin"
