"""Times the other engine that reads a model's format, with no HTTP, and prints JSON lines.

usage: peer.py MODEL [STREAMS...]

An EXL2 folder runs on exllamav2, an EXL3 folder on exllamav3, and a GGUF file on llama.cpp, whose
`llama-batched-bench` must be on the PATH. The work and the lines are those of load.py.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

STREAMS, TOKENS, PREFILL = (1, 8, 32), 256, 4096  # a stream reads TOKENS, and writes as many
SAMPLED = {"temperature": 0.8, "top_p": 0.9}


def peer_of(model):
    """The name of the engine that reads this model's format."""
    if model.suffix == ".gguf":
        return "llama.cpp"
    quantisation = json.loads((model / "config.json").read_text()).get("quantization_config", {})
    return "exllamav3" if quantisation.get("quant_method") == "exl3" else "exllamav2"


def cache_tokens(streams):
    """The size of cache that every engine gets."""
    return max(1024 * max(streams), 65536)


def report(mode, streams, rate):
    figures = {"streams": streams, "decode_tokens_per_s": {"sampled": round(rate, 1)}}
    print(json.dumps({"mode": mode} | figures), flush=True)


def report_prefill(mode, seconds):
    print(json.dumps({"mode": mode, "prefill_tokens_per_s": round(PREFILL / seconds)}), flush=True)


def time_generator(mode, generator, make_job, all_streams):
    """Times exllamav2's generator or exllamav3's, which are driven alike."""

    def timed(streams, prompt_tokens, new_tokens):
        """Seconds until each job has a token, and all jobs' tokens per second from then on."""
        prompts = torch.randint(256, 128000, (streams, 1, prompt_tokens))
        jobs, start = [make_job(ids, new_tokens) for ids in prompts], time.perf_counter()
        generator.enqueue(jobs)
        while min(job.new_tokens for job in jobs) < 1:
            generator.iterate()
        first, before = time.perf_counter(), sum(job.new_tokens for job in jobs)
        while generator.num_remaining_jobs():
            generator.iterate()
        tokens = sum(job.new_tokens for job in jobs) - before
        return first - start, tokens / (time.perf_counter() - first)

    for streams in all_streams:
        # Both tune their kernels, and exllamav2 records a shape's graphs on its 205th call.
        timed(streams, TOKENS, 220)
        report(mode, streams, timed(streams, TOKENS, TOKENS)[1])
    report_prefill(mode, min(timed(1, PREFILL, 2)[0] for _ in range(3)))


def exllamav2(folder, streams):
    """Its "stock" is what it does without flash-attn: one request at a time. Its "ceiling" is its
    batching mode with attention made free, so flash-attn could only be slower."""
    os.environ["EXLLAMA_NO_SDPA"] = "1"  # its SDPA path is not causal
    from exllamav2 import ExLlamaV2, ExLlamaV2Cache, ExLlamaV2Config, ExLlamaV2Tokenizer, attn
    from exllamav2.generator import ExLlamaV2DynamicGenerator, ExLlamaV2DynamicJob, ExLlamaV2Sampler

    def make_job(ids, new_tokens):
        top_k = int(ids.numel() == PREFILL)  # it samples on the CPU, which is no part of a prefill
        settings = ExLlamaV2Sampler.Settings(**SAMPLED, top_k=top_k, token_repetition_penalty=1.0)
        return ExLlamaV2DynamicJob(input_ids=ids, max_new_tokens=new_tokens, gen_settings=settings)

    def generator(tokens, **options):
        cache = ExLlamaV2Cache(model, max_seq_len=tokens)
        return ExLlamaV2DynamicGenerator(model, cache, ExLlamaV2Tokenizer(config), **options)

    config = ExLlamaV2Config(str(folder))
    config.max_seq_len = 8192
    model = ExLlamaV2(config)
    model.load()
    stock = generator(config.max_seq_len, paged=False, max_batch_size=1)
    time_generator("exllamav2, stock", stock, make_job, [1])
    attn.has_flash_attn_with_paged, attn.flash_attn_with_kvcache = True, lambda q, **_: q
    config.no_flash_attn = False
    ceiling = generator(cache_tokens(streams), max_batch_size=max(streams))
    time_generator("exllamav2, ceiling", ceiling, make_job, streams)


def exllamav3(folder, streams):
    from exllamav3 import Cache, ComboSampler, Config, Generator, Job, Model, Tokenizer

    def make_job(ids, new_tokens):
        return Job(ids, new_tokens, sampler=ComboSampler(**SAMPLED))

    config = Config.from_directory(str(folder))
    model = Model.from_config(config)
    cache = Cache(model, max_num_tokens=cache_tokens(streams))
    model.load()
    generator = Generator(model, cache, Tokenizer.from_config(config), max(streams))
    time_generator("exllamav3", generator, make_job, streams)


def llama_cpp(file, streams):
    """Its benchmark feeds random tokens, and does not sample."""

    def timed(count, prompt_tokens, new_tokens, runs):
        work = ["-npl", ",".join([str(count)] * runs), "-npp", prompt_tokens, "-ntg", new_tokens]
        work += ["-c", count * (prompt_tokens + new_tokens), "-m", file, "-ngl", 999]
        command = ["llama-batched-bench", *map(str, work), "--output-format", "jsonl"]
        lines = subprocess.check_output(command, text=True).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    for count in streams:
        _, warm = timed(count, TOKENS, TOKENS, runs=2)
        report("llama.cpp", count, warm["speed_tg"])
    report_prefill("llama.cpp", min(run["t_pp"] for run in timed(1, PREFILL, 1, runs=3)))


def llama_bench(program, file, cores, prompts, new_tokens, *options):
    """llama.cpp's tokens per second for each of the prompts' lengths, and then for one reply: the
    better of two runs. It has no HTTP or sampling to do."""
    work = ["-m", file, "-t", cores, "-p", ",".join(map(str, prompts)), "-n", new_tokens, "-r", 2]
    command = [program, *map(str, [*work, *options]), "-o", "json"]
    output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    return [max(row["samples_ts"]) for row in json.loads(output)]


PEERS = {"llama.cpp": llama_cpp, "exllamav3": exllamav3, "exllamav2": exllamav2}

if __name__ == "__main__":
    path = Path(sys.argv[1])
    PEERS[peer_of(path)](path, [*map(int, sys.argv[2:])] or STREAMS)
