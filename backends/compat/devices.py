"""The released check of direct copies. Hand-overs now always go through host memory."""

import torch


def copies_arrive(source: torch.device, target: torch.device) -> bool:
    """Whether a copy between two devices arrives. On some boards it gives zeros, and no error."""
    probe = torch.arange(1.0, 4097.0)
    return torch.equal(probe.to(source).to(target).cpu(), probe)
