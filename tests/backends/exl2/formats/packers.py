"""Writes whole models in each format, with none of Tortie's code.

Each packer takes float32 [columns, rows], and gives its tensors and the weights they stand for.
"""

import json
import re
import shutil
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def words(values, bits):
    """Along the last dimension."""
    stream = np.unpackbits(values.byte().numpy()[..., None], -1, bits, "little")
    stream = stream.reshape(len(values), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.packbits(stream, -1, "little").copy().view(np.int32))


def integers(weight, bits, group_size, symmetric=False, shuffled=False, dtype=torch.half):
    rows, largest = weight.shape[1], 2**bits - 1
    groups = torch.arange(rows) // (rows if group_size == -1 else group_size)
    groups = groups[torch.randperm(rows)] if shuffled else groups
    members = [weight[:, groups == group] for group in groups.unique()]
    high = torch.stack([part.amax(1) for part in members], 1).clamp(min=1e-3)
    low = torch.stack([part.amin(1) for part in members], 1).clamp(max=-1e-3)
    if symmetric:
        low = -(high := torch.maximum(high, -low))
    scales = ((high - low) / largest).to(dtype)
    zeros = (-low / scales).round().clamp(1, largest)
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, largest)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(weight, bits=4, group_size=128, less=1, **settings):
    codes, scales, zeros, groups, decoded = integers(weight, bits, group_size, **settings)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - less, bits)}
    return tensors | {"scales": scales.T, "g_idx": groups}, decoded


def awq(weight):
    codes, scales, zeros, _, decoded = integers(weight, 4, 64)
    order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
    return tensors | {"scales": scales.T}, decoded


def marlin(weight):
    codes, scales, _, _, decoded = integers(weight, 4, 128, symmetric=True)
    tiles = codes.reshape(-1, 4, 2, 8, weight.shape[1] // 16, 2, 4, 2)
    lanes = tiles.permute(4, 0, 3, 6, 1, 7, 2, 5).flatten(1)
    shuffled = scales.T.unflatten(1, (-1, 8, 8)).transpose(2, 3).flatten(1)
    return {"B": words(lanes, 4), "s": shuffled}, decoded


def pack_quantized(weight):
    codes, scales, _, _, decoded = integers(weight, 4, 128, symmetric=True, dtype=torch.bfloat16)
    tensors = {"weight_packed": words(codes, 4), "weight_shape": torch.tensor(weight.shape)}
    return tensors | {"weight_scale": scales}, decoded


def fp8_blocks(weight):
    """The last block of columns may be short, as that of a latent and its RoPE key is."""
    columns, rows = weight.shape
    padded = torch.cat([weight, weight.new_zeros(-columns % 128, rows)])
    blocks = padded.unflatten(1, (-1, 64)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": codes.view(-1, rows)[:columns], "weight_scale_inv": scales[:, 0, :, 0]}
    return tensors, (codes.float() * scales).view(-1, rows)[:columns]


def int8(weight):
    largest = weight.abs().amax(1, keepdim=True)
    codes = (weight / largest * 127).round()
    return {"weight": codes.char(), "SCB": largest[:, 0]}, codes * largest / 127


def table(weight):
    """bitsandbytes' 4 bits. The file gives the levels, so any will do."""
    levels, blocks = torch.linspace(-1.2, 1.2, 16).tan() / np.tan(1.2), weight.reshape(-1, 64)
    largest = blocks.abs().amax(1, keepdim=True)
    codes = torch.bucketize(blocks / largest, (levels[1:] + levels[:-1]) / 2)
    state = json.dumps({"shape": weight.shape, "blocksize": 64}).encode()
    tensors = {
        "weight": (codes[:, ::2] << 4 | codes[:, 1::2]).byte().reshape(-1, 1),
        "weight.absmax": largest[:, 0],
        "weight.quant_map": levels.float(),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state)).byte(),
    }
    return tensors, (levels[codes] * largest).float().reshape(weight.shape)


def fp4(weight, group_size):
    """NVFP4 for groups of 16, and MXFP4 for groups of 32."""
    blocks, sizes = (
        weight.unflatten(1, (-1, group_size)),
        torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
    )
    scales, divisor = blocks.abs().amax(2) / 6, 448 * 6 / weight.abs().max()
    if group_size == 16:
        stored = (scales * divisor).to(torch.float8_e4m3fn)
        tensors = {"weight_scale": stored, "weight_global_scale": divisor[None]}
        scales = stored.float() / divisor
    else:
        tensors = {"weight_scale": (scales.log2().ceil() + 127).byte()}
        scales = scales.log2().ceil().exp2()
    codes = torch.bucketize(blocks.abs() / scales[..., None], (sizes[1:] + sizes[:-1]) / 2)
    tensors["weight_packed"] = words((codes + 8 * (blocks < 0)).flatten(1), 4).view(torch.uint8)
    return tensors, (sizes[codes] * blocks.sign() * scales[..., None]).flatten(1)


def exl3_values(states, codebook):
    multiplier = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}[codebook]
    hashes = states.astype("<u4") * np.uint32(multiplier)
    marker = {codebook: torch.tensor(multiplier).int()} if codebook != "3inst" else {}
    if codebook == "mul1":
        factor, offset = np.array([0x1EEE, 0xC931], "<u2").view("<f2").astype(float)
        values = (1024 + hashes[..., None].view("u1").sum(-1)) * factor + offset
    else:
        hashes = hashes + np.uint32(64248484 * (codebook == "3inst")) & 0x8FFF8FFF ^ 0x3B603B60
        values = hashes[..., None].view("<f2").astype(float).sum(-1)
    return torch.from_numpy(values.astype("<f2")).double(), marker


def exl3(weight, rate=4, codebook="mul1"):
    """Random bits for weights of this shape and size: finding the best ones needs a GPU."""
    columns, rows = (size + -size % 128 for size in weight.shape)
    trellis = torch.randint(-(2**15), 2**15, (rows // 16, columns // 16, int(16 * rate))).short()
    rings = np.unpackbits(trellis.numpy().view("<u4").astype(">u4").view("u1"), -1)
    ends = (np.arange(1, 257) * rate).astype(int)
    bits = rings.take(ends[:, None] + np.arange(-16, 0), -1)
    values, marker = exl3_values(np.packbits(bits, -1).view(">u2")[..., 0], codebook)
    # A tile's index is column % 8, row % 8 // 2, column // 8, row // 8 and row % 2.
    tiles = values.unflatten(2, (8, 4, 2, 2, 2)).permute(0, 5, 3, 6, 1, 4, 2)
    signs = [[(-1) ** (r & c).bit_count() for c in range(128)] for r in range(128)]
    hadamard = torch.tensor(signs).double() / 128**0.5
    blocks = tiles.reshape(rows // 128, 128, columns // 128, 128).transpose(1, 2)
    decoded = (hadamard @ blocks @ hadamard).transpose(1, 2).reshape(rows, columns)
    suh, svh = ((torch.rand(n) + 0.5) * torch.randn(n).sign() for n in (rows, columns))
    suh, svh = (suh * weight.std() / 2).half(), svh.half()
    decoded = (suh[:, None] * decoded * svh).T[: len(weight), : weight.shape[1]]
    return {"trellis": trellis, "suh": suh, "svh": svh} | marker, decoded.float()


COMPRESSED = {"quant_method": "compressed-tensors"}
EXL3 = {"quant_method": "exl3"}
GPTQ = {"quant_method": "gptq", "group_size": 128}
FORMATS = {
    "gptq": (gptq, GPTQ),
    "gptq-act-order": (partial(gptq, group_size=32, shuffled=True), GPTQ | {"group_size": 32}),
    "gptq-v2": (partial(gptq, less=0, group_size=-1), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq-3-bit": (partial(gptq, bits=3, group_size=32), GPTQ | {"group_size": 32}),
    "gptq-8-bit": (partial(gptq, bits=8, symmetric=True), GPTQ),
    "awq": (awq, {"quant_method": "awq", "version": "gemm", "group_size": 64}),
    "marlin": (marlin, GPTQ | {"checkpoint_format": "marlin"}),
    "w4a16": (pack_quantized, COMPRESSED | {"format": "pack-quantized"}),
    "nvfp4": (partial(fp4, group_size=16), COMPRESSED | {"format": "nvfp4-pack-quantized"}),
    "mxfp4": (partial(fp4, group_size=32), COMPRESSED | {"format": "mxfp4-pack-quantized"}),
    "fp8": (fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 64]}),
    "int8": (int8, {"quant_method": "bitsandbytes"}),
    "nf4": (table, {"quant_method": "bitsandbytes"}),
}


def write_model(source, folder, packer, config, keys=r"layers\.\d+\.", transposed=False):
    """Packs the matrices that `keys` finds. Gives `folder`, and an unquantised twin beside it."""
    torch.manual_seed(0)
    packed, decoded = {}, load_file(source / "model.safetensors")
    for key, weight in decoded.items():
        if weight.dim() != 2 or not re.search(keys, key):
            packed[key] = weight
            continue
        tensors, weight = packer((weight.T if transposed else weight).float().contiguous())
        decoded[key] = weight.T if transposed else weight
        packed |= {key.removesuffix("weight") + name: t for name, t in tensors.items()}
    twin = folder.with_name(f"{folder.name}-decoded")
    for place, tensors in (folder, packed), (twin, decoded):
        shutil.copytree(source, place, ignore=shutil.ignore_patterns("*.safetensors"))
        save(tensors, place)
    edit_config(folder, quantization_config=config)
    return folder, twin


def save(tensors, folder):
    copies = {key: t.clone(memory_format=torch.contiguous_format) for key, t in tensors.items()}
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(copies, folder / "model.safetensors")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
