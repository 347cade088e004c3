"""The reports, against the loader. The plans are made in this process, which has torch already."""

import asyncio
import json
import random
from dataclasses import replace

import psutil
import pytest
import torch

from backends.exl2.executor.loader import load
from backends.exl2.formats import Exl2Matrix
from backends.exl2.formats.exl2 import WIDTHS
from backends.exl2.formats.outline import OutlineCheckpoint, exl2_groups
from backends.exl2.kernels.devices import imagined_card
from backends.exl2.memory.load_plan import plan_load
from backends.exl2.memory.plan import GIB
from backends.fit import fitting, planner
from backends.fit.question import Machine
from backends.fit.report import CACHE_MODES, BranchFit, FitReport
from common.config.setup import ModelSetup
from common.errors import NoRoomError
from common.hub.outlines import fetch_outlines
from common.hub.repository import DownloadError, Repository
from common.protocol.loading import LoadOptions
from tests.backends.exl2.formats.packers import FORMATS, write_model
from tests.backends.fit.support import REPO, publish
from tests.hub import files_of
from tests.server import FIXTURES

CPU = torch.device("cpu")
EXL2 = "tiny-chat-2.7bpw", "tiny-chat-6.5bpw", "random-mixtral"
EXL3 = sorted(folder.name for folder in FIXTURES.glob("tiny-chat-exl3-*"))


@pytest.fixture
def fit(hub, monkeypatch):
    async def plan_here(*question):
        return planner.plan_all(*question)

    def fit(revision=None, settings=None, **machine):
        def setup_of(folder):
            return ModelSetup(LoadOptions(folder, **settings or {}), None)

        return asyncio.run(
            fitting.fit_repository(REPO, revision, None, setup_of, Machine(**machine))
        )

    monkeypatch.setattr(fitting, "_plan_in_child", plan_here)
    monkeypatch.setattr(planner, "visible_devices", lambda listed: [CPU])
    publish(hub)
    return fit


def needed(options, devices=(CPU,)):
    return plan_load(options, devices, [GIB]).plan.shares[0].needed


def test_the_loader_does_what_the_report_said(fit, hub, monkeypatch):
    options = LoadOptions(FIXTURES / "tiny-chat-4.5bpw")
    least = needed(replace(options, cache_mode="Q4", cache_size=256))
    seen = set()
    for free in least - 1, least, (least + needed(options)) // 2:
        memory = psutil.virtual_memory()._replace(available=free)
        monkeypatch.setattr(psutil, "virtual_memory", lambda memory=memory: memory)
        [branch] = fit("4.5bpw").branches
        for mode in CACHE_MODES:
            try:
                context = load(replace(options, cache_mode=mode), devices=[CPU]).info.max_seq_len
            except NoRoomError as error:
                context = 0
                assert mode != "FP16" or branch.problem == str(error)
            assert branch.contexts[mode] == context
            seen.add(context)
        assert branch.context == branch.contexts["FP16"]
    assert seen == {0, 256, 512}  # refusals, and contexts shortened from 1,024


@pytest.mark.parametrize("name", [*FORMATS, *EXL2, *EXL3])
def test_an_outline_is_planned_as_its_model_is(name, hub, tmp_path):
    folder = FIXTURES / name
    if name in FORMATS:
        folder, _ = write_model(FIXTURES / "tiny-chat-fp16", tmp_path / name, *FORMATS[name])
    hub.repositories[REPO] = {"main": files_of(folder)}
    [outline] = fetch_outlines(Repository(REPO), None, tmp_path)
    card = [imagined_card(0)], [24 * GIB]
    whole = plan_load(LoadOptions(folder), *card)
    outlined = plan_load(LoadOptions(outline.folder), *card, OutlineCheckpoint)
    assert whole.main.parts[0].kernels.preferred.name == "cuda"
    assert outlined.plan.sizes == whole.plan.sizes
    # Headers give the sum of an EXL2 matrix's widths, and packing rounds each width's rows up
    # to 128. That is much for these matrices, which have only a few hundred.
    slack = 0.1 if name in EXL2 else 0
    weights = whole.plan.shares[0].weights
    assert outlined.plan.shares[0].weights == pytest.approx(weights, rel=slack)
    on_cpu = [torch.device("cpu")], [24 * GIB]
    weights = plan_load(LoadOptions(folder), *on_cpu).plan.shares[0].weights
    outlined = plan_load(LoadOptions(outline.folder), *on_cpu, OutlineCheckpoint)
    assert outlined.plan.shares[0].weights == pytest.approx(weights, rel=0.01)


def test_made_up_groups_suit_any_exl2_matrix():
    for seed in range(300):
        rng = random.Random(seed)
        groups, widths = rng.randint(3, 200), rng.sample(WIDTHS, rng.randint(1, 3))
        sizes = [(rng.choice(widths), rng.choice([1, 2, 4])) for _ in range(groups)]
        units, words = sum(size for _, size in sizes), sum(bits * size for bits, size in sizes)
        tensors = {
            "q_weight": torch.zeros(words, 32, dtype=torch.int32),
            "q_groups": exl2_groups(units, words, groups),
            "q_scale": torch.zeros(groups, 4, dtype=torch.int32),
            "q_scale_max": torch.zeros(groups),
            "q_invperm": torch.arange(32 * units),
        }
        assert Exl2Matrix.from_tensors(tensors).unit_bits.sum() == words, seed


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_every_branch_is_reported_from_its_headers(fit, hub, honours_ranges):
    hub.honours_ranges = honours_ranges
    report = fit(vram=(24, 12), bandwidth=1e9)
    assert [(it.revision, it.format, it.bits) for it in report.branches] == [
        *((f"{bits}bpw", "EXL2", bits) for bits in (2.7, 4.5, 6.5)),
        ("8.0bpw", None, None),
    ]
    *sound, damaged = report.branches
    assert (report.best, damaged.context) == ("6.5bpw", 0)
    assert [it.free_bytes / GIB for it in report.devices] == [23.25, 11.25]
    assert sound[0].tokens_per_s > sound[1].tokens_per_s > sound[2].tokens_per_s
    assert "8.0bpw: output.safetensors is damaged" in report.table()
    assert not honours_ranges or hub.bytes_sent < 4 * 140_000


def test_a_tensor_split_reads_its_layers_on_all_cards_at_once(fit):
    by_layer, by_tensor = (
        fit(settings={"tensor_parallel": on}, vram=(24, 24), bandwidth=1e9).branches[0]
        for on in (False, True)
    )
    assert 1.7 < by_tensor.tokens_per_s / by_layer.tokens_per_s < 2  # the head stays whole


def test_a_lower_bit_rate_is_taken_where_the_higher_does_not_fit(fit):
    settings = {"max_seq_len": 512}
    options = LoadOptions(FIXTURES / "tiny-chat-4.5bpw", **settings)
    size = (needed(options, [imagined_card(0)]) + 50_000) / GIB + 0.75
    report = fit(settings=settings, vram=(size,))
    assert ([it.context for it in report.branches], report.best) == ([512, 512, 0, 0], "4.5bpw")
    assert "6.5bpw: The model needs" in report.table()
    assert fit(vram=(0.5,)).best is None


@pytest.mark.parametrize(
    ("contexts", "best"),
    [((32768, 8192, 4096), "1"), ((4096, 2048, 0), "0"), ((2048, 2048, 2048), "2")],
)
def test_bits_are_given_up_only_for_an_ample_context(contexts, best):
    branches = [
        BranchFit(revision=str(size), format=None, bits=None, size_bytes=size, context=context)
        for size, context in enumerate(contexts)
    ]
    assert FitReport(model="", branches=branches).best == best


def test_what_the_loader_refuses_is_named_with_the_repository(fit, hub):
    files = hub.repositories[REPO]["4.5bpw"]
    config = json.loads(files["config.json"])
    files["config.json"] = json.dumps(config | {"hidden_size": 2 * config["hidden_size"]}).encode()
    del hub.repositories[REPO]["2.7bpw"]["config.json"]
    problems = [it.problem for it in fit().branches]
    assert problems[0].startswith(f"{REPO} has no config.json")
    assert f"in {REPO} has the shape" in problems[1]
    assert problems[2] is None
    for revision, message in ("main", "no safetensors weights in main"), ("x", "no branch, tag"):
        with pytest.raises(DownloadError, match=message):
            fit(revision)


def test_a_mirror_that_lists_no_branches_still_has_main(hub, tmp_path, warnings):
    hub.repositories[REPO], hub.lists_branches = {"main": publish(hub)["2.7bpw"]}, False
    assert [it.revision for it in fetch_outlines(Repository(REPO), None, tmp_path)] == ["main"]
    assert "only main is read" in warnings[0]


@pytest.mark.gpu
def test_an_imagined_card_is_planned_as_a_real_one(monkeypatch):
    monkeypatch.setenv("TORTIE_IMITATE_CARD", "RTX3090")  # attention's scratch follows the card
    options, card = LoadOptions(FIXTURES / "tiny-chat-4.5bpw"), torch.device("cuda", 0)
    assert needed(options, [imagined_card(0)]) == needed(options, [card])
