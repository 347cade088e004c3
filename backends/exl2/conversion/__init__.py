"""Makes EXL2 folders from unquantised ones. The quick method itself is in quantise.py."""
