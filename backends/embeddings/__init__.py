"""Embedding models, run by sentence-transformers in a process of their own."""
