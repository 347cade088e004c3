"""A GPU's products with matrices that live in host memory: on the CPU, or streamed to the card."""
