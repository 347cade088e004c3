import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from backends.exl2.config.architecture import Activation, DeltaShape, Experts
from backends.exl2.formats import DenseMatrix
from backends.exl2.formats.grouped import Levels
from backends.exl2.kernels.cuda import compiler
from backends.exl2.kernels.cuda.attention_tiles import AttentionTiles
from backends.exl2.kernels.cuda.compiler import SOURCES, cached_kernel, checked, compile_kernel
from backends.exl2.kernels.cuda.exchange import CudaExchange
from backends.exl2.kernels.cuda.launcher import Card, open_launcher
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.kernels.lora_site import LoraSite
from backends.exl2.kernels.offload.matrices import OffloadKernel
from backends.exl2.spec.cache import BITS, CacheFormat
from backends.exl2.spec.parameters import Attention, Norm, Rotation, Update
from backends.exl2.spec.weights import MlpWeights
from common.errors import LoadError
from tests.backends.exl2.factories import RandomGrouped, exl2_matrix, scattered_batch, shape_of
from tests.backends.exl2.formats.exl3_models import exl3_matrix
from tests.backends.exl2.formats.made import read_case
from tests.backends.exl2.kernels.test_cuda_delta_rule import random_step

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
CPU = torch.device("cpu")
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


class Recorder:
    """A launcher that only notes which kernels are asked for."""

    device = CPU
    sums = Sums.FP32

    def __init__(self, card):
        self.card, self.wanted = card, set()

    def kernel(self, name, **defines):
        self.wanted.add((name, tuple(defines.items())))
        return lambda *arguments, shared=0: None

    def host_tensor(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)


def kernels_of_an_8b_model(card, folder):
    recorder, shape = Recorder(card), shape_of(hidden=4096, heads=32, kv_heads=8, head_dim=128)
    matrix = exl2_matrix([(4, 128)], 128)
    mlp = CudaKernel(recorder).gated_mlp(matrix, matrix, matrix, Activation.SILU)
    for tokens in (8, 16, 24, 32, 300):
        mlp.apply(torch.zeros(tokens, 128).half())
    tall = exl2_matrix([(4, 128)] * 32, 32)
    CudaKernel(recorder).linear(tall).apply(torch.zeros(40, 4096).half())
    for kind in (3, Levels.FP8, Levels.TABLE):
        project = CudaKernel(recorder).linear(RandomGrouped(kind, 128, 32, 64)).apply
        project(torch.zeros(1, 128).half()), project(torch.zeros(300, 128).half())
    CudaKernel(recorder).linear(read_case("nvidia-modelopt/nvfp4", folder)[0]).apply(
        torch.zeros(1, 192).half()
    )
    rotated = [exl3_matrix(128, 128, 2.5)] * 3
    CudaKernel(recorder).gated_mlp(*rotated, Activation.CLAMPED_SWIGLU).apply(
        torch.zeros(1, 128).half()
    )
    mlps, experts = [MlpWeights(matrix, matrix, matrix)] * 8, Experts(8, 2, 128, True)
    mix = CudaKernel(recorder).experts(mlps, Activation.SILU, experts).mix
    route = CudaKernel(recorder).router(DenseMatrix(torch.zeros(8, 128))).apply
    for x in torch.zeros(1, 128).half(), torch.zeros(300, 128).half():
        mix(x, route(x))
    switched = Experts(8, 2, 128, True, sigmoid=True, own_scales=True)
    sigmoid = CudaKernel(recorder).experts(mlps, Activation.SILU, switched)
    sigmoid.mix(x, route(x))
    ops, (batch, _) = CudaOps(recorder, shape), scattered_batch([(0, 1), (0, 20)], "cpu")
    residual = ops.embed(torch.zeros(1, 4096), batch.ids, batch.ids)
    rms, layer_norm = Norm(residual, 1e-5), Norm(residual, 1e-5, centred=True)
    ops.add_norm(residual, None, rms, None)
    ops.add_norm(residual, Update(residual, rms, stream_scale=0.5), layer_norm, None)
    for bits in BITS.values():
        odd = bits == 6  # so that every switch is compiled both ways
        rotation, caches = Rotation(torch.zeros(64), odd), torch.zeros(2, 1, 8, 128)
        extras = {"cap": 50, "norm": layer_norm, "sinks": residual} if odd else {}
        extras |= {"norm": rms, "keys_as_values": True, "normed_values": True} if bits == 4 else {}
        extras |= {"norm": rms, "norms_across_heads": True} if bits == 8 else {}
        layer = Attention(*caches, CacheFormat(128, bits), 32, rotation, 1, **extras)
        ops.attend(ops.store(torch.zeros(21, 6144), layer, batch), layer, batch, batch.ids)
    layer = Attention(*caches, CacheFormat(100), 32, Rotation(torch.zeros(50)), 1)
    narrow = CudaOps(recorder, shape_of(heads=32, kv_heads=8, head_dim=100))
    narrow.attend(narrow.store(torch.zeros(21, 4800), layer, batch), layer, batch, None)
    ops.gate(ops.gather(residual, batch.ids), residual, batch.ids)
    ops.adapt(residual, [residual], LoraSite(["o_proj"], 1, CPU, torch.half), batch.ids)
    ops.recur(*random_step(DeltaShape(16, 48, 128, 128, 4), CPU), None)
    ops.sampling.mask(residual, residual)
    ops.sampling.draw(residual, residual)
    ops.sampling.score(residual, residual, 1)
    ops.sampling.shape(*[residual] * 4)
    for own in matrix, rotated[0]:
        offloaded = OffloadKernel([own], CPU, CudaKernel(recorder), recorder).linear(own)
        offloaded.apply(torch.zeros(300, 128).half())
    exchange = CudaExchange([recorder] * 2, 8)
    exchange.all_to_all(0, exchange.all_reduce(0, residual), residual)
    return recorder.wanted


@pytest.fixture
def lasting_cache(monkeypatch):
    """A later run compiles only what has changed. The cache's own key has the sources, the defines
    and NVRTC's version, and this folder's name adds the options in compiler.py."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(Path(compiler.__file__).read_bytes()).hexdigest()
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "tortie" / "tests" / digest))


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_kernel_compiles(arch, lasting_cache, tmp_path, monkeypatch):
    # Most of the time goes on optimising, so only the card that has every kernel gets it in full.
    # For the others, the compiler and the assembler still refuse whatever the card lacks.
    if arch != 90 and tuple(checked(nvrtc.nvrtcVersion())) >= (12, 9):
        monkeypatch.setattr(compiler, "OPTIONS", (*compiler.OPTIONS, "--Ofast-compile=max"))
    wanted = kernels_of_an_8b_model(Card(arch, 40, 4 << 20, SHARED_KIB[arch] << 10), tmp_path)
    hoppers = {"attend_hopper", "multiply_hopper", "arrange", "add_runs"}
    foreign = {"multiply_wide"} if arch == 90 else hoppers
    assert {name for name, _ in wanted} == {path.stem for path in SOURCES.glob("*.cu")} - foreign
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cubins = pool.map(lambda kernel: cached_kernel(kernel[0], arch, dict(kernel[1])), wanted)
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.parametrize(
    ("arch", "head_dim", "tiles"),
    [
        (75, 128, (1, 16)),
        (86, 128, (1, 32)),
        (86, 64, (2, 64)),
        (86, 256, (1, 64)),  # where none fits twice
        (80, 128, (2, 64)),
        (90, 256, (1, 64)),
        (90, 512, (1, 64)),
    ],
)
def test_prompts_take_the_largest_tiles_that_fit_twice(arch, head_dim, tiles):
    card = Card(arch, 40, 4 << 20, SHARED_KIB[arch] << 10)
    assert AttentionTiles.of(shape_of(head_dim=head_dim), card).chunk[:2] == tiles


def test_launches_overlap_only_where_their_blocks_stay_spread():
    cards = [Card(arch, 40, 4 << 20, kib << 10) for arch, kib in SHARED_KIB.items()]
    assert [card.arch for card in cards if card.overlaps_launches] == [90]


def test_ptx_is_kept_apart_from_machine_code(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cached_kernel("place", 75, {}).startswith(b"\x7fELF")
    assert b".target sm_75" in cached_kernel("place", 75, {}, ptx=True)


@pytest.mark.gpu
def test_a_newer_card_can_imitate_an_older_one(monkeypatch):
    monkeypatch.setenv("TORTIE_IMITATE_CARD", "T4")
    assert open_launcher(torch.device("cuda:0")).card.arch == 75
    monkeypatch.setenv("TORTIE_IMITATE_CARD", "T5")
    with pytest.raises(LoadError, match="must be T4 or RTX3090"):
        open_launcher(torch.device("cuda:0"))


def test_a_compile_error_shows_the_compilers_words():
    with pytest.raises(RuntimeError, match=r'identifier "WIDTH" is undefined'):
        compile_kernel("add_norm", 86, {"THREADS": 32})


def test_the_cache_spares_the_compiler_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled = []
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda *job: compiled.append(job[1]) or compile_kernel(*job)
    )
    cubin = cached_kernel("place", 86, {})
    assert cached_kernel("place", 86, {}) == cubin
    (stored,) = tmp_path.glob("tortie/kernels/*")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert cached_kernel("place", 86, {}) == cubin
    assert cached_kernel("place", 75, {}) != cubin
    assert compiled == [86, 86, 75]
