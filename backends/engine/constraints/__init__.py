"""Holds replies to grammars, and follows their reasoning. Only masks.py needs torch."""
