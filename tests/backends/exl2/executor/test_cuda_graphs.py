"""Graphs without a GPU: a recording of the emulator's launches stands in for each.

Like a graph, it repeats the same work on the same memory, and runs none of our Python again.
"""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from backends.exl2.conversion.quantise import quantise_model
from backends.exl2.executor import cuda_graphs, tensor_parallel
from backends.exl2.executor.loader import load
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.memory import load_plan
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from common.protocol.sampling import SamplerSettings
from common.runtime.lockstep import Lockstep
from tests.backends.engine.harness import Bench
from tests.backends.exl2.conversion.test_convert import save_original
from tests.backends.exl2.executor.test_tensor_parallel import logits_of
from tests.backends.exl2.factories import FIXTURES, error
from tests.backends.exl2.formats import packers
from tests.vision_models import build_vision_model


class RecordedGraph(TorchDispatchMode):
    """Keeps torch's operations, and is given the kernels' launches."""

    capturing = None
    replays = 0

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert not isinstance(result, int | float), f"{operation} makes the host wait"
        if not operation.is_view and "empty" not in operation.name():
            self.work.append(
                lambda: tree_map(Tensor.copy_, result, operation(*args, **kwargs or {}))
            )
        return result

    def replay(self):
        RecordedGraph.replays += 1
        for each in self.work:
            each()


@pytest.fixture
def recorded_graphs(monkeypatch, emulated_turing):
    @contextmanager
    def capture(graph, *_):
        with graph, monkeypatch.context() as patch:
            patch.setattr(RecordedGraph, "capturing", graph)
            yield

    def kernel(name, real=emulated_turing.kernel, **defines):
        def launch(*args, run=real(name, **defines), **kwargs):  # noqa: B008
            if graph := RecordedGraph.capturing:
                graph.work.append(partial(run, *args, **kwargs))
            else:
                run(*args, **kwargs)

        return launch

    def choose_kernels(device, model, options):
        ops = CudaOps(emulated_turing, model.shape)
        return Kernels(ops, CudaKernel(emulated_turing), TorchKernel(device, torch.half))

    monkeypatch.setattr(emulated_turing, "kernel", kernel)
    monkeypatch.setattr(load_plan, "choose_kernels", choose_kernels)
    monkeypatch.setattr(tensor_parallel, "choose_kernels", choose_kernels)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(cuda_graphs, "GRAPH_ROWS", (1, 4))  # the emulator is slow
    monkeypatch.setattr(cuda_graphs, "PREFILL_ROWS", (24,))


def replies(loaded):
    """Of requests that start and end at different steps, so that the graphs have padding."""
    sampler = SamplerSettings(temperature=0, ban_eos_token=True)
    prompts = {4: [5, 9, 14], 2: [7] * 2, 3: [*range(20, 35)]}
    requests = [
        GenerationRequest(ids, sampler, count, logprobs=0) for count, ids in prompts.items()
    ]
    return [token for result in Bench(*loaded).run(*requests) for token in result.tokens]


@pytest.mark.parametrize("kind", ["window cache", "recurrent", "M-RoPE"])
def test_graphs_reply_as_single_launches_do(kind, tmp_path, request):
    folder = FIXTURES / "random-gemma2"
    if kind == "recurrent":
        save_original(tmp_path / "original", "Qwen3NextForCausalLM")
        quantise_model(tmp_path / "original", folder := tmp_path / "exl2", bits=4.5)
    elif kind == "M-RoPE":
        build_vision_model("qwen2.5", folder := tmp_path)
    request.getfixturevalue("recorded_graphs")  # only now, since Transformers reads torch.cuda
    options = LoadOptions(folder, max_seq_len=1024, chunk_size=256, vision=kind == "M-RoPE")
    loaded = load(options, devices=[torch.device("cpu")])
    has = {"window cache": loaded.info.window_cache_size, "recurrent": loaded.info.states}
    assert has.get(kind, loaded.info.vision)
    before = RecordedGraph.replays
    found = replies(loaded)
    assert RecordedGraph.replays >= before + 4  # the prompts' step too
    loaded.runner._shapes = []
    expected = replies(loaded)
    assert [token.id for token in found] == [token.id for token in expected]
    logprobs = [[token.score.logprob for token in each] for each in (found, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.01)


@pytest.mark.parametrize(("kind", "rows"), [("4.5bpw", 4), ("fp16", 0), ("fp16 MLPs", 0)])
def test_a_last_page_is_a_chunk_of_its_own_if_any_layer_needs_cublas(
    kind, rows, tmp_path, recorded_graphs, monkeypatch
):
    """Or a short prompt would round one way when it is new, and another when it is cached."""
    folder = FIXTURES / f"tiny-chat-{kind.split()[0]}"
    if kind == "fp16 MLPs":
        gptq = packers.gptq, packers.GPTQ
        folder, _ = packers.write_model(folder, tmp_path / "gptq", *gptq, keys="self_attn")
    monkeypatch.setattr(cuda_graphs, "GRAPH_ROWS", (4,))
    monkeypatch.setattr(cuda_graphs, "PREFILL_ROWS", ())
    loaded = load(LoadOptions(folder, max_seq_len=256), devices=[torch.device("cpu")])
    assert loaded.info.kernel == ("torch" if kind == "fp16" else "cuda")
    assert loaded.runner.invariant_rows == rows


def test_a_tensor_split_replays_its_exchanges(recorded_graphs, monkeypatch):
    """The emulator runs one kernel at a time, so here even graphs take turns, and meet."""

    def meet(lockstep, job, item, real=Lockstep.meet):
        if graph := RecordedGraph.capturing:
            graph.work.append(partial(real, lockstep, job, item))
        return real(lockstep, job, item)

    def run(lockstep, jobs, in_turns, real=Lockstep.run):
        return real(lockstep, jobs)

    monkeypatch.setattr(Lockstep, "meet", meet)
    monkeypatch.setattr(Lockstep, "run", run)
    monkeypatch.setattr(cuda_graphs, "PREFILL_ROWS", ())
    options = LoadOptions(FIXTURES / "random-qwen2", max_seq_len=256, tensor_parallel=True)
    loaded, before = load(options, devices=[torch.device("cpu")] * 2), RecordedGraph.replays
    reference = load_file(FIXTURES / "reference" / "random-qwen2.safetensors")
    found = logits_of(loaded, reference["input_ids"][:9].tolist())
    assert error(found, reference["logits"][:9]) < 5e-3
    assert RecordedGraph.replays == before + 2 * 2  # the first of three steps is too long
