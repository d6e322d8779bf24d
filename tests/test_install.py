"""What an install gets: the build, the choice of torch, the messages without kernels, and the OpenMP runtime."""

import ctypes
import importlib
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from parity import assert_drafts_like_stock
from tiny import tiny_inputs

import hf_specprefill as sp
from hf_specprefill.checks import require
from hf_specprefill.kernels import dispatch
from hf_specprefill.kernels.cpu import openmp

ROOT = Path(__file__).parents[1]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it imitates a Linux machine")


@pytest.fixture
def first_use():
    """The kernels are looked for anew."""
    caches = (dispatch._best_backend, dispatch._loads)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def warnings_on_torch(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_drafts_like_stock(model, tiny_inputs(9))
    assert sp.last_stats(model).backend == "torch"
    return [text for warning in caught if "hf_specprefill" in (text := str(warning.message))]


@pytest.mark.parametrize(
    ("built", "advice"), [((), "installed without its native CPU kernels"), (("avx512",), "built for another CPU")]
)
def test_without_kernels_torch_runs_and_says_why_once(model, monkeypatch, first_use, built, advice):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(dispatch, "_is_built", built.__contains__)
    (warning,) = warnings_on_torch(model)
    assert advice in warning


def test_kernels_that_cannot_be_loaded_are_not_reported_as_missing(model, monkeypatch, first_use, tmp_path):
    (tmp_path / f"damaged{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_bytes(b"not a library")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(dispatch, "_module_name", lambda variant: "damaged" if variant == "portable" else "absent")
    reason, verdict = warnings_on_torch(model)
    assert "portable kernels were built, but cannot be loaded" in reason and "damaged" in reason
    assert "cannot be loaded" in verdict and "reinstall" not in verdict


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("AVX512", "avx512 avx2 portable"), ("AVX2", "avx2 portable"), ("DEFAULT", "portable"), ("SVE256", "portable")],
)
def test_the_variants_that_a_cpu_supports(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert dispatch.supported_variants() == tuple(expected.split())


def test_the_kernels_use_the_runtime_that_torch_controls_and_load_no_other():
    ask = ctypes.CFUNCTYPE(ctypes.c_int)(openmp.find(openmp._libraries(), [("omp_get_max_threads",)]).popitem()[1])
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(7)
        assert ask() == 7
    finally:
        torch.set_num_threads(before)
    assert set(openmp.functions()) in (set(openmp.GCC), set(openmp.LLVM))
    for variant in dispatch.runnable_variants():
        binary = Path(dispatch.native_backend(variant).module.__file__).read_bytes()
        assert b"libgomp" not in binary and b"libomp" not in binary


@on_linux
def test_the_runtime_is_found_through_torchs_own_dependencies():
    """This is the only way on macOS, and where a wheel has renamed the runtime."""
    (address,) = openmp.find([torch._C.__file__], [("omp_get_thread_num",)]).values()
    spans = [part.addr.split("-") for part in psutil.Process().memory_maps(grouped=False) if "omp" in part.path]
    assert any(int(start, 16) <= address < int(end, 16) for start, end in spans)
    assert openmp.find(["no-such-library", torch._C.__file__], [("omp_get_thread_num", "no_such_function")]) == {}


def test_a_missing_extra_is_named_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.delenv("HF_SPECPREFILL_RUN", raising=False)
    with pytest.raises(ImportError, match=r"absent is not installed: pip install 'hf-specprefill\[peft\]'$"):
        require("absent", "peft")
    monkeypatch.setenv("HF_SPECPREFILL_RUN", "./run")
    with pytest.raises(ImportError, match=r"absent is not installed: \./run install peft$"):
        require("absent", "peft")


def test_the_build_succeeds_without_a_compiler(tmp_path):
    command = [sys.executable, "setup.py", "-q", "build_ext", "-b", tmp_path / "lib", "-t", tmp_path / "temp"]
    missing = str(tmp_path / "no-compiler")
    subprocess.run(
        command, cwd=ROOT, env={**os.environ, "CC": missing, "CXX": missing}, check=True, capture_output=True
    )
    assert not list(tmp_path.rglob("*.so"))


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


# It has no torch, records what pip and setup.py are asked for, and pretends to compile.
FAKE_PYTHON = """
case "$*" in
  -c*) exit 1 ;;
  *--version* | *setuptools*) ;;
  setup.py*)
    echo build $HF_SPECPREFILL_BUILD >>"$CALLS"
    for module in ${COMPILES-$HF_SPECPREFILL_BUILD}; do touch hf_specprefill/_$module.abi3.so; done ;;
  *)
    echo "$@" >>"$CALLS"
    echo "noise from pip"
    [ -z "$CTRL_C" ] || { trap 'exit 1' INT; kill -INT 0; }
    exit ${PIP_STATUS:-0} ;;
esac
"""


@pytest.fixture
def clone(tmp_path):
    """Calling it runs ./run in a clone whose programs are fakes, and gives the result and what they were asked."""
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    for name in ("run", "setup.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "hf_specprefill").mkdir()
    (tmp_path / "hf_specprefill/simd.h").touch()
    program(tmp_path / ".venv/bin/python", FAKE_PYTHON)
    program(tmp_path / ".venv/bin/hf-specprefill", 'echo "$HF_SPECPREFILL_RUN: $*"')
    program(tmp_path / "bin/nvidia-smi", '[ -n "$DRIVER" ] && echo "$DRIVER"')
    calls = tmp_path / "calls"

    def run(*arguments, **variables):
        calls.write_text("")
        environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CALLS": str(calls), **variables}
        result = subprocess.run(
            ["./run", *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            start_new_session=True,  # as in a terminal of its own, where Ctrl-C reaches nothing else
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        return result, calls.read_text().replace(str(tmp_path), "ROOT")

    return run


@on_linux
def test_run_installs_what_each_command_needs_once(clone):
    result, calls = clone("generate", "a model")
    assert (result.returncode, result.stdout) == (0, "./run: generate a model\n")
    assert "Installing" in result.stderr and "noise" not in result.stderr
    assert "--editable ROOT " in calls and f"build native {dispatch.supported_variants()[0]}\n" in calls
    result, calls = clone("compress")
    assert (result.stderr, calls) == ("", "")
    _, calls = clone("serve")
    assert "--editable ROOT[serve] " in calls and "build" not in calls
    assert "--editable ROOT[peft,documents] " in clone("install", "peft", "serve", "documents")[1]
    result, calls = clone("install", "pfet")
    assert (result.returncode, calls) == (2, "") and "peft" in result.stderr
    clone("install", "test")
    assert clone("generate", HF_SPECPREFILL_KERNELS="portable")[1] == ""


@on_linux
def test_run_compiles_again_what_it_has_built_when_a_source_changes(clone, tmp_path):
    clone("generate", HF_SPECPREFILL_KERNELS="portable")
    built = {path.name for path in tmp_path.rglob("*.so")}
    assert "_portable.abi3.so" in built
    (tmp_path / "hf_specprefill/simd.h").touch()
    result, calls = clone("generate", COMPILES="native")
    assert {f"_{name}.abi3.so" for name in calls.removeprefix("build").split()} == built
    assert [path.name for path in tmp_path.rglob("*.so")] == ["_native.abi3.so"]  # no stale binary stays
    assert result.returncode == 0 and "could not be compiled" in result.stderr
    assert clone("generate")[1] == ""


@on_linux
def test_run_shows_the_log_of_a_failed_install_and_tries_again(clone):
    result, _ = clone("generate", PIP_STATUS="1")
    assert (result.returncode, result.stdout) == (1, "") and "noise from pip" in result.stderr
    assert "--editable" in clone("generate")[1]


@on_linux
def test_ctrl_c_stops_the_install_without_a_second_try_or_a_log(clone):
    result, calls = clone("generate", CTRL_C="1")
    assert (result.returncode, result.stdout, calls.count("pip install")) == (130, "", 1)
    assert "noise" not in result.stderr


@on_linux
@pytest.mark.parametrize(
    ("variables", "ending"),
    [
        ({}, "torch==2.13.0+cpu"),
        ({"DRIVER": "580.65.06"}, "torch==2.13.0"),
        ({"DRIVER": "550.54.15\n550.54.15"}, "/cu126"),
        ({"DRIVER": "580.65.06", "TORCH_INDEX": "mine"}, "torch==2.13.0 --index-url mine"),
    ],
)
def test_run_pins_torch_in_the_build_that_suits_the_machine(clone, variables, ending):
    (call,) = (line for line in clone("generate", **variables)[1].splitlines() if "torch==" in line)
    assert call.endswith(ending)
