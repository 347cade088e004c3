"""LoRA adapters: read from PEFT folders, and applied row by row within a batch."""
