"""Moves a draft head to where the load plan puts it, once its model is there."""

from dataclasses import replace

from loguru import logger

from backends.exl2.drafting.head import DraftHeadSpec, Host
from backends.exl2.executor.head_runner import HeadRunner
from backends.exl2.executor.model_runner import ModelRunner
from backends.exl2.kernels.devices import name_of, on_device
from backends.exl2.memory.footprint import measure, size_of_experts
from backends.exl2.memory.load_plan import LoadPlan
from common.protocol.loading import ModelInfo

_NAMES = {"mtp": "the model's MTP head", "eagle3": "an EAGLE-3 head", "assistant": "an assistant"}


def load_head(
    head: DraftHeadSpec, planned: LoadPlan, model: ModelRunner, info: ModelInfo
) -> HeadRunner:
    """The head's runner, beside the loaded model that `info` describes."""
    assert planned.draft is not None
    ((kernels, layers, _),) = planned.draft.parts
    head = replace(head, model=head.model.stretched(info.max_seq_len))
    window_cache_size = info.window_cache_size if head.borrowed_layers else 0
    host = Host(planned.main.model, model.stages, info.cache_size, bool(window_cache_size))
    with on_device(kernels.ops.device):
        stage = head.build(host, kernels)
    needs = measure(head.model, kernels, planned.chunk_size, planned.batch_size)
    own = ModelInfo(
        architecture=head.model.shape.name,
        max_seq_len=info.max_seq_len,
        cache_size=info.cache_size,
        chunk_size=info.chunk_size,
        max_batch_size=info.max_batch_size,
        vocab_size=info.vocab_size,
        device=name_of(kernels.ops.device),
        kernel=kernels.preferred.name,
        weight_bytes=sum(needs.layers) + needs.head,  # with a shared output layer: guesses read it
        rope_scale=head.model.rope_scale,
        rope_alpha=head.model.rope_alpha or 1,
        cache_mode=head.model.cache_mode,
        cache_bytes=stage.cache_bytes,
        expert_bytes=size_of_experts(head.model, kernels, layers),
        expert_share=info.expert_share,
        window_cache_size=window_cache_size,
    )
    logger.info("Guesses come from {} (draft_model.draft_mode).", _NAMES[head.kind])
    # Only a model's own head was trained on its images' features.
    vision = model.vision if head.kind == "mtp" else None
    return HeadRunner(stage, own, head.model.shape.hidden, vision)
