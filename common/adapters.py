"""LoRA adapters, as requests and the worker name them."""

from typing import NamedTuple


class AdapterSlot(NamedTuple):
    """Adapter weights that the worker holds. They must stay there until the request has ended."""

    slot: int  # from 0 up to LoadOptions.adapter_slots
    digest: bytes  # differs whenever the weights do: cached pages are found by it
