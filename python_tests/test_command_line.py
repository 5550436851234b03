import sys

import pytest

import lipkern
from lipkern.__main__ import main
from lipkern._kernels import library


def test_doctor_names_what_will_run(capsys):
    main(["doctor"])
    assert f"float64 MLP on cpu runs on {library.instruction_sets()[0]}" in capsys.readouterr().out


def test_doctor_notices_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(
        lipkern, "grad_norms", lambda model, x: 1.001 * lipkern.reference.grad_norms(model, x)
    )
    with pytest.raises(SystemExit, match="grad_norms disagrees"):
        main(["doctor"])


def test_demo_compares_three_jobs(capsys):
    main(["demo"])
    printed = capsys.readouterr().out
    assert "fused path" in printed and printed.count("agrees with the reference") == 3


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(SystemExit, match=r"lipkern\[demo\]"):
        main(["demo"])
