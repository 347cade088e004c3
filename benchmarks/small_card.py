"""Runs main.py as if its GPU had only $SMALL_CARD_GIB, without taking the rest from others.

usage: SMALL_CARD_GIB=12 small_card.py ARGUMENT...

The plan finds that much free, less a CUDA context's share, and torch refuses to allocate more.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

CONTEXT_GIB = 0.6


def shrink_the_card():
    import torch

    size = int((float(os.environ["SMALL_CARD_GIB"]) - CONTEXT_GIB) * 2**30)

    def mem_get_info(device=None, real=torch.cuda.mem_get_info):
        torch.cuda.set_per_process_memory_fraction(size / real(device)[1], device)
        return size - torch.cuda.memory_reserved(device), size

    torch.cuda.mem_get_info = mem_get_info


if __name__ == "__mp_main__":  # a child process, which imports its parent's script
    shrink_the_card()
if __name__ == "__main__":
    from main import main

    main()
