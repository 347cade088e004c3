import ctypes
import importlib.metadata
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock, Timeout
from torch.utils import cpp_extension

from backends.exl2.kernels.choice import KernelChooser, choose_kernels
from backends.exl2.kernels.cpu import compiler
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.kernels.exllamav2 import check_version, import_extension
from backends.exl2.kernels.matrices import KernelUnavailable
from backends.exl2.spec.model import ModelSpec
from common.errors import LoadError
from common.protocol.loading import LoadOptions
from tests.backends.exl2.cards import card, install
from tests.backends.exl2.factories import FIXTURES


@pytest.mark.parametrize("version", ["0.3.1", "0.3.2+cu128.torch2.8.0"])
def test_a_recent_exllamav2_passes_the_check_in_silence(version, monkeypatch, log):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    check_version(unsafe_launch=False)
    assert log == []


def test_an_old_exllamav2_needs_unsafe_launch(monkeypatch, log):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.2.9+cu121")
    with pytest.raises(KernelUnavailable, match=r"0\.2\.9\+cu121 is older.*unsafe_launch"):
        check_version(unsafe_launch=False)
    check_version(unsafe_launch=True)
    assert "is not checked" in log[0]


def test_an_old_card_without_a_compiler_falls_back_to_torch_and_the_log_says_why(monkeypatch, log):
    install(monkeypatch, card("Tesla P100", 60))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    monkeypatch.setattr(cpp_extension, "ROCM_HOME", None)
    options = LoadOptions(FIXTURES / "tiny-chat-4.5bpw")
    kernels = choose_kernels(torch.device("cuda:0"), ModelSpec.read(options), options)
    assert (kernels.preferred.name, kernels.ops.name) == ("torch", "torch")
    assert "not cuda: the Tesla P100 is older than Turing" in log[0]
    assert "not exllamav2: exllamav2's extension is not built" in log[0]


@pytest.mark.parametrize(
    ("name", "arch", "warning"),
    [
        ("Tesla P40", 61, "at 1/64 of its FP32 rate"),
        ("NVIDIA GeForce GTX 1660 Ti", 75, "no tensor cores"),
        ("NVIDIA GeForce MX550", 75, "no tensor cores"),
        ("Tesla P100", 60, None),
        ("Tesla T4", 75, None),
    ],
)
def test_a_card_that_is_slow_for_its_age_is_warned_of(name, arch, warning, monkeypatch, log):
    (gpu,) = install(monkeypatch, card(name, arch))
    reasons = KernelChooser(gpu, "auto", unsafe_launch=False).reasons
    assert ("suit this card" in reasons) == (warning is None)
    assert [name in line and warning in line for line in log] == ([True] if warning else [])


def test_deterministic_is_refused_without_the_cuda_kernels():
    options = LoadOptions(FIXTURES / "tiny-chat-4.5bpw", kernel="torch", deterministic=True)
    with pytest.raises(LoadError, match=r"model\.deterministic needs the cuda kernels, which cpu"):
        choose_kernels(torch.device("cpu"), ModelSpec.read(options), options)


def test_the_log_claims_fp16_sums_only_of_the_kernel_that_has_them():
    chooser = KernelChooser(torch.device("cpu"), "torch", unsafe_launch=False, sums=Sums.FP16)
    assert chooser.for_matrices().name == "torch"
    assert chooser.reasons == "model.kernel asks for it"


def without_avx2(monkeypatch):
    monkeypatch.setattr(compiler, "_host_features", lambda: {"avx": True, "avx2": False})


def without_llvmlite(monkeypatch):
    monkeypatch.delitem(sys.modules, compiler.__name__)
    monkeypatch.setitem(sys.modules, "llvmlite", None)


def without_torchs_threads(monkeypatch):
    monkeypatch.setattr(compiler, "_parallel_for", compiler._parallel_for.__wrapped__)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: ctypes.pythonapi)


@pytest.mark.parametrize(
    ("lack", "reason"),
    [
        (without_avx2, "this CPU has neither AVX2"),
        (without_llvmlite, "llvmlite cannot be imported"),
        (without_torchs_threads, "compiled code cannot run here"),
    ],
)
def test_where_the_cpu_kernel_cannot_run_torch_does_and_the_log_says_why(lack, reason, monkeypatch):
    monkeypatch.setattr(compiler, "host_compiler", compiler.host_compiler.__wrapped__)
    lack(monkeypatch)
    chooser = KernelChooser(torch.device("cpu"), "auto", unsafe_launch=False)
    assert chooser.for_matrices().name == "torch"
    assert f"not cpu: {reason}" in chooser.reasons
    with pytest.raises(LoadError, match=f"model.kernel is cpu, .* {reason}"):
        KernelChooser(torch.device("cpu"), "cpu", unsafe_launch=False).for_matrices()


@pytest.fixture
def toolkit(monkeypatch, tmp_path):
    """A machine on which the extension would be built, in `tmp_path`."""
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", "cuda")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(os, "environ", {"PATH": "", "TORCH_EXTENSIONS_DIR": str(tmp_path)})


def test_a_killed_build_does_not_block_the_next(toolkit, tmp_path, monkeypatch):
    def build(name):
        with pytest.raises(Timeout):  # another load would wait, and not take this build for dead
            FileLock(tmp_path / "exllamav2_ext.lock").acquire(blocking=False)
        return "waits" if baton.exists() else "builds"

    baton = Path(cpp_extension._get_build_directory("exllamav2_ext", verbose=False), "lock")
    baton.touch()
    monkeypatch.setattr(importlib, "import_module", build)
    assert import_extension() == "builds"


def test_no_build_is_tried_with_rocm_7(toolkit, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2.26015")
    with pytest.raises(KernelUnavailable, match="does not compile with ROCm 7"):
        import_extension()
