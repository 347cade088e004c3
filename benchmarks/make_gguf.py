"""Writes the yardstick's shape with random weights, for llama.cpp. It needs `gguf`.

usage: make_gguf.py FILE

The weights are Q4_0 with a Q6_K head: llama.cpp's fastest kind at about our size.
"""

import sys

import numpy as np
from make_model import KV, SHAPES


def write_gguf(path, shape):
    from gguf import GGMLQuantizationType as Kind
    from gguf import GGUFWriter

    out, random = GGUFWriter(path, "llama"), np.random.default_rng(0)
    hidden, inner = shape.hidden, shape.inner
    queries, keys = shape.attention or (hidden, KV)
    out.add_block_count(shape.layers)
    out.add_embedding_length(hidden)
    out.add_feed_forward_length(inner)
    out.add_context_length(8192)
    out.add_head_count(queries // shape.head_dim)
    out.add_head_count_kv(keys // shape.head_dim)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_vocab_size(shape.vocab)
    out.add_tokenizer_model("none")
    if shape.attention:
        out.add_key_length(shape.head_dim)
        out.add_value_length(shape.head_dim)
    if shape.experts:
        out.add_expert_count(shape.experts)
        out.add_expert_used_count(shape.per_token)

    def matrix(name, columns, rows, kind=Kind.Q4_0, experts=0):
        # A block's weights and bytes, where its scale lies, and a scale that keeps results small.
        weights, size, at, scale = (32, 18, 0, 0.1) if kind == Kind.Q4_0 else (256, 210, 208, 5e-4)
        sides = (experts, columns) if experts else (columns,)
        blocks = random.integers(0, 256, (*sides, rows // weights, size), dtype=np.uint8)
        blocks[..., at : at + 2] = np.array([scale / rows**0.5], np.float16).view(np.uint8)
        out.add_tensor(f"{name}.weight", blocks.reshape(*sides, -1), raw_dtype=kind)

    matrix("token_embd", shape.vocab, hidden)
    matrix("output", shape.vocab, hidden, Kind.Q6_K)
    out.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    sizes = {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    sizes |= {"attn_output": (hidden, queries)}
    mlp = {"ffn_down": (hidden, inner), "ffn_gate": (inner, hidden), "ffn_up": (inner, hidden)}
    for layer in range(shape.layers):
        for block in "attn", "ffn":
            out.add_tensor(f"blk.{layer}.{block}_norm.weight", np.ones(hidden, np.float32))
        for name, size in sizes.items():
            matrix(f"blk.{layer}.{name}", *size)
        for name, size in mlp.items():
            matrix(
                f"blk.{layer}.{name}{'_exps' * bool(shape.experts)}", *size, experts=shape.experts
            )
        if shape.experts:
            router = random.standard_normal((shape.experts, hidden), np.float32) / hidden**0.5
            out.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    write_gguf(sys.argv[1], SHAPES["8b"])
