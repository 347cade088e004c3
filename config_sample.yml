# Tortie's settings. Copy this file to config.yml, and change what you need.
# Values shown are the defaults. A key that is commented out is unset, and shows an example.
# Paths are relative to the working directory; put a Windows path in single quotes, or in none.
# TABBY_<SECTION>_<KEY> variables override this file, and flags (--port 5001) override both.
# Keys marked "No effect" are accepted so that a TabbyAPI config loads as it is.

network:
  # The address to listen on. 0.0.0.0 opens the server to other machines.
  host: 127.0.0.1

  # The port to listen on. If it is busy, the next one is tried.
  port: 5000

  # Serve without the keys in api_tokens.yml. Whoever reaches the port is then an admin.
  disable_auth: false

  # Web origins that may call the server with credentials, and while keys are off.
  # allowed_origins: ['https://chat.example.com']

  # Names by which the server may be called while keys are off, beside localhost and its addresses.
  # * is a wildcard.
  # allowed_hosts: [llm.example.com, '*.ts.net']

  # Download an image that a request names by a web address, if that address is public.
  fetch_images: false

  # Addresses and networks that are not public, but that images may be fetched from.
  # fetch_private_networks: [192.168.1.0/24]

  # TabbyAPI's key. True overrules fetch_images; false turns nothing on.
  disable_fetch_requests: false

  # Add the Python traceback to the reply when a request fails inside the server.
  send_tracebacks: false

  # The API dialects to serve: any of oai, kobold and ollama.
  api_servers: [oai]

  # The largest request body that is read.
  max_body_mib: 32.0

  # How many replies may wait for their turn. Beyond that, a request gets a 429.
  max_waiting_requests: 1024

  # Let several keys reuse each other's cached prompts. Each can then find out, by guessing, what
  # the others have sent.
  share_cache: false

  # How long running replies may go on after Ctrl-C or SIGTERM.
  drain_seconds: 10.0

logging:
  # Log each prompt as the model gets it.
  log_prompt: false

  # Log the sampler settings of each request.
  log_generation_params: false

  # Log each HTTP request.
  log_requests: false

  # Log the body of each chat request.
  log_chat_completion_requests: false

model:
  # The folder that holds a folder for each model, or a list of such folders and Hugging Face
  # caches, as [models, ~/.cache/huggingface]. Downloads go to the first.
  model_dir: models

  # The model to load at the start, as `tortie models` names it. Unset: the only model in the first
  # model_dir, if any.
  # model_name: Llama-3.1-8B-Instruct-exl2

  # Let an admin's request load the model that it names. api_keys_may_load, or a max_loaded_models
  # above 1, turns it on too.
  inline_model_loading: false

  # Also list dummy_model_names as models, for clients that insist on certain names.
  use_dummy_models: false

  # The names that use_dummy_models lists.
  dummy_model_names: [gpt-3.5-turbo]

  # Keys of this section or of draft_model that also apply to models loaded through the API or
  # inline.
  # use_as_default: [max_seq_len, cache_size]

  # Free the model's memory after this long without a request; the next request loads it again. 0 is
  # never.
  idle_unload_seconds: 0.0

  # Restart the model if its process shows no sign of life for this long. 0 is never.
  hang_seconds: 120.0

  # How many models may be loaded at once, for a request's `model` to choose among. The least
  # recently used one leaves when another needs its place or its memory.
  max_loaded_models: 1

  # More models to load at the start, after model_name.
  # preload_models: [Qwen2.5-Coder-1.5B-exl2]

  # Other names by which a request may ask for models, each with the model that it means.
  # model_aliases: {coder: Qwen2.5-Coder-1.5B-exl2}

  # Let a request with any key load the model that it names, and not only an admin's.
  api_keys_may_load: false

  # TabbyAPI's choice of inference library.
  # No effect: Tortie's own engine runs the model.
  backend: exllamav2

  # The matrix kernel: cuda (Turing and newer), exllamav2 (older cards and ROCm), cpu (without a
  # GPU), torch (any device; exact, but slow), or auto for the first of these that suits.
  kernel: auto

  # Quantise an FP16 or BF16 model as it loads: int8 (also called eetq), fp8, nf4 or fp4.
  # quantize: nf4

  # Give a request the same logits, bit for bit, whatever else is served or cached. Long prompts are
  # read more slowly. It needs an NVIDIA GPU from Turing on.
  deterministic: false

  # Sum most of a long prompt's products in FP16, which rounds more. Unset: on GeForce RTX cards,
  # the only ones known to gain.
  # fp16_sums: false

  # The context in tokens, prompt and reply together. Unset or -1: the model's own, reduced if
  # memory is short.
  # max_seq_len: 8192

  # Tokens of cache, shared by all requests, or auto to take the free memory, which many requests at
  # once need. Unset: max_seq_len.
  # cache_size: auto

  # Tokens of cache in the layers that see only a sliding window, as in Gemma 3. More serves more
  # requests at once. Unset: a chunk and three windows for each context in cache_size.
  # window_cache_size: 16384

  # The precision of the cache: FP16, or Q8, Q6 or Q4 for 53%, 41% or 28% of the memory.
  cache_mode: FP16

  # The most tokens that one step computes. Less saves memory; more reads prompts faster. It doubles
  # while no reply is running, if there is memory to spare.
  chunk_size: 2048

  # The most requests that generate at once; the rest wait. Unset: 32, or fewer if memory is short
  # for the states of a model with recurrent layers.
  # max_batch_size: 32

  # When the context fills before a request's max_tokens, drop the oldest tokens and go on. If
  # false, the reply ends there.
  rolling_context: true

  # Above 0, an overlong chat loses its oldest turns and is not refused, as if each request had set
  # this: the tokens to leave free for the reply, and at least an eighth of the context.
  generate_window: 0

  # If a prompt is an earlier one with a stretch cut out, reuse what follows the cut. That is quick,
  # but not exact. A request can set it too.
  context_shift: false

  # Claim cache for a reply as it grows, and not all at its start.
  # No effect: a reply always claims cache as it grows.
  output_chunking: true

  # Spread the model over the GPUs by their free memory. If false, the first GPU takes it all.
  gpu_split_auto: true

  # MiB that an automatic split leaves free, for each GPU.
  autosplit_reserve: [96.0]

  # GiB of weights for each GPU, in place of an automatic split. The cache comes on top.
  # gpu_split: [20, 24]

  # Split every layer across all the GPUs, so that they work on each token at once. That suits the
  # replies of a large dense model. `bench --compare-splits` shows what it gains.
  tensor_parallel: false

  # How GPUs exchange data under tensor_parallel.
  # No effect: GPUs exchange data through host memory.
  tensor_parallel_backend: native

  # With auto, what does not fit the GPUs stays in RAM and runs on the CPU: experts first, then
  # whole layers. Unset or off: such a model is refused.
  # offload: auto

  # Stretch the context by dividing positions by this.
  rope_scale: 1.0

  # Stretch the context by NTK scaling. Unset or auto: as far as max_seq_len needs.
  # rope_alpha: auto

  # The chat template: a file in templates/, less .jinja, or one of the model's named templates.
  # Unset: the model's own.
  # prompt_template: chatml

  # Load the vision tower of a model that has one, so that it reads images. Unset: if neither the
  # context nor the cache must shrink for it.
  # vision: false

  # Set enable_thinking for the chat template in every request.
  force_enable_thinking: false

  # Move a chat reply's reasoning from content to reasoning_content. Unset: if the template uses
  # thinking tags.
  # reasoning: false

  # The text that opens the reasoning.
  reasoning_start_token: <think>

  # The text that closes the reasoning.
  reasoning_end_token: </think>

  # Text to drop from the start of the reasoning.
  # reasoning_suppress_header: thought

  # The syntax in which the model writes tool calls, as docs/api/agents.md names it. Unset: the one
  # that the template shows.
  # tool_format: mistral

draft_model:
  # The folder that holds a folder for each draft model, or a list as for model_dir.
  draft_model_dir: models

  # What guesses tokens for the model to check: a small model with the same tokenizer, an EAGLE-3
  # head or Gemma 4's assistant.
  # draft_model_name: Llama-3.2-1B-Instruct-exl2

  # rope_scale for the draft model.
  draft_rope_scale: 1.0

  # rope_alpha for the draft model.
  # draft_rope_alpha: auto

  # cache_mode for the draft model.
  draft_cache_mode: FP16

  # gpu_split for the draft model.
  # No effect: the draft model lives on the last GPU in use, with the head.
  # draft_gpu_split: [2, 0]

  # Where guesses come from: model (draft_model_name, or else the model's own MTP head if there is
  # room), mtp (the same, but the head must fit), ngram (earlier places in the context) or disabled.
  # Without a draft model or head, a request may still ask for ngram.
  draft_mode: model

  # The most tokens that are guessed in a step, up to 15.
  draft_num_tokens: 15

  # How many tokens must match earlier text before ngram guesses what followed them.
  ngram_match_min: 2

lora:
  # The folder that holds a folder for each adapter.
  lora_dir: loras

  # Adapters to apply to every request, each with a name and a scaling.
  # loras: [{name: pirate, scaling: 1.0}]

  # How many adapters stay in memory for requests that name one. A request for one more waits until
  # another is out of use.
  max_loaded_loras: 8

  # MiB of GPU memory to keep for adapters, beyond what loras needs. They also use whatever the
  # model leaves free.
  lora_reserve: 0.0

  # Let a request name an adapter on the Hugging Face Hub, which is downloaded to lora_dir.
  download_loras: false

embeddings:
  # The folder that holds a folder for each embedding model and reranker, or a list as for
  # model_dir.
  embedding_model_dir: models

  # Where the embedding model and the reranker run: cpu, cuda or auto.
  embeddings_device: cpu

  # The embedding model to load at the start.
  # embedding_model_name: all-MiniLM-L6-v2

  # The cross-encoder to load at the start, for /v1/rerank.
  # rerank_model_name: ms-marco-MiniLM-L6-v2

sampling:
  # A file in sampler_overrides/, less .yml, that sets or forces sampler values.
  # override_preset: safe_defaults

  # What logprobs describe unless the request says: raw, the model's own distribution, or processed,
  # the one left after the samplers.
  logprobs_mode: raw

memory:
  # GiB of host memory for each model's cached prompts, taken as needed and while it is free. 0 is
  # off. auto: half of the free memory, or 0 if the model itself runs in host memory.
  host_cache_size: auto

  # A folder in which cached prompts outlive restarts and unloads. Its files hold users'
  # conversations. Unset: none.
  # disk_cache_dir: cache

  # GiB that all models together may keep in disk_cache_dir.
  disk_cache_size: 20.0

  # Have torch allocate GPU memory through cudaMallocAsync.
  # No effect: torch's default allocator is used.
  cuda_malloc_async: true

  # MB of system memory for the saved states of recurrent models.
  # No effect: recurrent states share host_cache_size.
  sysmem_recurrent_cache: 4096

developer:
  # Use the exllamav2 kernel even if the installed version is not the supported one.
  unsafe_launch: false

  # The devices to use in place of the visible GPUs: cpu or cuda:N. One that is listed twice acts as
  # two, each with half of its free memory, so that a split can be tried on one.
  # devices: ['cuda:0', 'cuda:0']

  # Answer a request for a stream with one plain reply.
  disable_request_streaming: false

  # Ask the system to run the server at its highest priority.
  # No effect: the server runs at normal priority.
  realtime_process_priority: false

  # Also send the log to a Seq server.
  # No effect: the log goes to standard error alone.
  seqlog: false

  # The address of the Seq server.
  # No effect: the log goes to standard error alone.
  seqlog_server_url: http://localhost:5341

  # The key of the Seq server.
  # No effect: the log goes to standard error alone.
  # seqlog_api_key: your-seq-key
