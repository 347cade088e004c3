"""Evens out a layer split, whose devices read a prompt at the pace of the one with most to do."""

from bisect import bisect_left
from dataclasses import replace

from backends.exl2.memory.plan import Plan, Share, place

# A reply passes the devices in turn, so it loses by each layer that moves to a slower one.
_MOST_REPLY_TIME = 1.1  # of its time with the devices filled in order
_STEPS = 1024


def balanced(plan: Plan) -> Plan:
    """The plan with the same sizes and devices, whose longest share takes the least time."""
    devices = {share.device.index: share.device for share in plan.shares}
    keeps_headroom = all(share.beyond_headroom >= 0 for share in plan.shares)
    filled = _seconds(plan.shares)

    def within(step: int) -> list[Share]:
        """The shares, if none takes more than so many steps of the whole time."""
        seconds = filled * step / _STEPS
        limited = [
            replace(it.device, weight_limit=int(it.device.bandwidth * seconds) + _head(it))
            for it in plan.shares
        ]
        shares = place(limited, plan.sizes, keeps_headroom)
        return shares if shares and _seconds(shares) <= _MOST_REPLY_TIME * filled else []

    shares = within(bisect_left(range(_STEPS), True, key=lambda step: bool(within(step))))
    evened = [replace(share, device=devices[share.device.index]) for share in shares]
    return replace(plan, shares=evened or plan.shares)


def _head(share: Share) -> int:
    """The bytes of the head and any draft model, which most of a prompt does not meet."""
    return share.has_head * share.device.footprint.head


def _seconds(shares: list[Share]) -> float:
    return sum(share.weights / share.device.bandwidth for share in shares)
