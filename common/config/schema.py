"""Every setting, in TabbyAPI's sections. The docstrings become config_sample.yml and `--help`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)

from common.config.values import (
    DeviceName,
    Folder,
    FolderOrOff,
    Folders,
    Length,
    Lower,
    Many,
    Name,
    OrOff,
    Size,
    Upper,
    pair_as_mode,
)
from common.protocol.generation import LogprobsMode
from common.protocol.loading import KernelChoice, Quantisation, Speculation

CacheMode = Annotated[
    Upper[Literal["FP16", "FP8", "Q8", "Q6", "Q4"]], BeforeValidator(pair_as_mode)
]
Auto = Literal["auto"]
Dialects = Annotated[
    Many[Lower[Literal["oai", "kobold", "ollama"]]], AfterValidator(lambda names: names or ["oai"])
]


class Section(BaseModel):
    """The base of the config's models. A field's docstring is its help text."""

    model_config = ConfigDict(
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        extra="forbid",
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )


class NetworkConfig(Section):
    """Where the server listens, who may call it, and its limits on requests."""

    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 opens the server to other machines."""
    port: Annotated[int, Field(ge=0, le=65535)] = 5000
    """The port to listen on. If it is busy, the next one is tried."""
    disable_auth: bool = False
    """Serve without the keys in api_tokens.yml. Whoever reaches the port is then an admin."""
    allowed_origins: Many[str] = Field(default=[], examples=[["https://chat.example.com"]])
    """Web origins that may call the server with credentials, and while keys are off."""
    allowed_hosts: Many[str] = Field(default=[], examples=[["llm.example.com", "*.ts.net"]])
    """Names by which the server may be called while keys are off, beside localhost and its
    addresses. * is a wildcard."""
    fetch_images: bool = False
    """Download an image that a request names by a web address, if that address is public."""
    fetch_private_networks: Many[IPvAnyNetwork] = Field(default=[], examples=[["192.168.1.0/24"]])
    """Addresses and networks that are not public, but that images may be fetched from."""
    disable_fetch_requests: bool = False
    """TabbyAPI's key. True overrules fetch_images; false turns nothing on."""
    send_tracebacks: bool = False
    """Add the Python traceback to the reply when a request fails inside the server."""
    api_servers: Dialects = ["oai"]
    """The API dialects to serve: any of oai, kobold and ollama."""
    max_body_mib: PositiveFloat = 32
    """The largest request body that is read."""
    max_waiting_requests: PositiveInt = 1024
    """How many replies may wait for their turn. Beyond that, a request gets a 429."""
    share_cache: bool = False
    """Let several keys reuse each other's cached prompts. Each can then find out, by guessing,
    what the others have sent."""
    drain_seconds: NonNegativeFloat = 10
    """How long running replies may go on after Ctrl-C or SIGTERM."""


class LoggingConfig(Section):
    """What is logged of each request."""

    log_prompt: bool = False
    """Log each prompt as the model gets it."""
    log_generation_params: bool = False
    """Log the sampler settings of each request."""
    log_requests: bool = False
    """Log each HTTP request."""
    log_chat_completion_requests: bool = False
    """Log the body of each chat request."""


class ModelChoice(Section):
    """Which model is loaded, and when."""

    model_dir: Folders = Path("models")
    """The folder that holds a folder for each model, or a list of such folders and Hugging Face
    caches, as [models, ~/.cache/huggingface]. Downloads go to the first."""
    model_name: Name | None = Field(default=None, examples=["Llama-3.1-8B-Instruct-exl2"])
    """The model to load at the start, as `tortie models` names it. Unset: the only model in the
    first model_dir, if any."""
    inline_model_loading: bool = False
    """Let an admin's request load the model that it names. api_keys_may_load, or a
    max_loaded_models above 1, turns it on too."""
    use_dummy_models: bool = False
    """Also list dummy_model_names as models, for clients that insist on certain names."""
    dummy_model_names: Many[str] = ["gpt-3.5-turbo"]
    """The names that use_dummy_models lists."""
    use_as_default: Many[str] = Field(default=[], examples=[["max_seq_len", "cache_size"]])
    """Keys of this section or of draft_model that also apply to models loaded through the API or
    inline."""
    idle_unload_seconds: NonNegativeFloat = 0
    """Free the model's memory after this long without a request; the next request loads it again.
    0 is never."""
    hang_seconds: NonNegativeFloat = 120
    """Restart the model if its process shows no sign of life for this long. 0 is never."""
    max_loaded_models: Annotated[int, Field(ge=1, le=16)] = 1
    """How many models may be loaded at once, for a request's `model` to choose among. The least
    recently used one leaves when another needs its place or its memory."""
    preload_models: Many[Name] = Field(default=[], examples=[["Qwen2.5-Coder-1.5B-exl2"]])
    """More models to load at the start, after model_name."""
    model_aliases: dict[str, Name] = Field(
        default={}, examples=[{"coder": "Qwen2.5-Coder-1.5B-exl2"}]
    )
    """Other names by which a request may ask for models, each with the model that it means."""
    api_keys_may_load: bool = False
    """Let a request with any key load the model that it names, and not only an admin's."""

    @model_validator(mode="after")
    def _imply_inline_loading(self) -> Self:
        if self.max_loaded_models > 1 or self.api_keys_may_load:
            self.inline_model_loading = True
        return self

    @property
    def model_dirs(self) -> list[Path]:
        """model_dir as a list, however it was written."""
        return self.model_dir if isinstance(self.model_dir, list) else [self.model_dir]

    def listed_dummies(self) -> list[str]:
        return self.dummy_model_names if self.use_dummy_models else []


class ModelSettings(Section):
    """How a model is loaded. Its tabby_config.yml and a load request can set these too."""

    backend: Lower[str] = "exllamav2"
    """TabbyAPI's choice of inference library."""
    kernel: Lower[KernelChoice] = "auto"
    """The matrix kernel: cuda (Turing and newer), exllamav2 (older cards and ROCm), cpu (without a
    GPU), torch (any device; exact, but slow), or auto for the first of these that suits."""
    quantize: Lower[Quantisation | Literal["eetq"]] | None = Field(default=None, examples=["nf4"])
    """Quantise an FP16 or BF16 model as it loads: int8 (also called eetq), fp8, nf4 or fp4."""
    deterministic: bool = False
    """Give a request the same logits, bit for bit, whatever else is served or cached. Long prompts
    are read more slowly. It needs an NVIDIA GPU from Turing on."""
    fp16_sums: bool | None = Field(default=None, examples=[False])
    """Sum most of a long prompt's products in FP16, which rounds more. Unset: on GeForce RTX cards,
    the only ones known to gain."""

    max_seq_len: Length = Field(default=None, examples=[8192])
    """The context in tokens, prompt and reply together. Unset or -1: the model's own, reduced if
    memory is short."""
    cache_size: Lower[PositiveInt | Auto] | None = Field(default=None, examples=["auto"])
    """Tokens of cache, shared by all requests, or auto to take the free memory, which many
    requests at once need. Unset: max_seq_len."""
    window_cache_size: PositiveInt | None = Field(default=None, examples=[16384])
    """Tokens of cache in the layers that see only a sliding window, as in Gemma 3. More serves
    more requests at once. Unset: a chunk and three windows for each context in cache_size."""
    cache_mode: CacheMode = "FP16"
    """The precision of the cache: FP16, or Q8, Q6 or Q4 for 53%, 41% or 28% of the memory."""
    chunk_size: PositiveInt = 2048
    """The most tokens that one step computes. Less saves memory; more reads prompts faster. It
    doubles while no reply is running, if there is memory to spare."""
    max_batch_size: PositiveInt | None = Field(default=None, examples=[32])
    """The most requests that generate at once; the rest wait. Unset: 32, or fewer if memory is
    short for the states of a model with recurrent layers."""
    rolling_context: bool = True
    """When the context fills before a request's max_tokens, drop the oldest tokens and go on. If
    false, the reply ends there."""
    generate_window: NonNegativeInt = 0
    """Above 0, an overlong chat loses its oldest turns and is not refused, as if each request had
    set this: the tokens to leave free for the reply, and at least an eighth of the context."""
    context_shift: bool = False
    """If a prompt is an earlier one with a stretch cut out, reuse what follows the cut. That is
    quick, but not exact. A request can set it too."""
    output_chunking: bool = True
    """Claim cache for a reply as it grows, and not all at its start."""

    gpu_split_auto: bool = True
    """Spread the model over the GPUs by their free memory. If false, the first GPU takes it all."""
    autosplit_reserve: Many[Size] = [96]
    """MiB that an automatic split leaves free, for each GPU."""
    gpu_split: Many[Size] = Field(default=[], examples=[[20, 24]])
    """GiB of weights for each GPU, in place of an automatic split. The cache comes on top."""
    tensor_parallel: bool = False
    """Split every layer across all the GPUs, so that they work on each token at once. That suits
    the replies of a large dense model. `bench --compare-splits` shows what it gains."""
    tensor_parallel_backend: Lower[str] = "native"
    """How GPUs exchange data under tensor_parallel."""
    offload: OrOff[Lower[Auto]] = Field(default=None, examples=["auto"])
    """With auto, what does not fit the GPUs stays in RAM and runs on the CPU: experts first, then
    whole layers. Unset or off: such a model is refused."""

    rope_scale: PositiveFloat = 1.0
    """Stretch the context by dividing positions by this."""
    rope_alpha: Lower[PositiveFloat | Auto] | None = Field(default=None, examples=["auto"])
    """Stretch the context by NTK scaling. Unset or auto: as far as max_seq_len needs."""

    prompt_template: Name | None = Field(default=None, examples=["chatml"])
    """The chat template: a file in templates/, less .jinja, or one of the model's named
    templates. Unset: the model's own."""
    vision: bool | None = Field(default=None, examples=[False])
    """Load the vision tower of a model that has one, so that it reads images. Unset: if neither
    the context nor the cache must shrink for it."""
    force_enable_thinking: bool = False
    """Set enable_thinking for the chat template in every request."""
    reasoning: bool | None = Field(default=None, examples=[False])
    """Move a chat reply's reasoning from content to reasoning_content. Unset: if the template
    uses thinking tags."""
    reasoning_start_token: str = "<think>"
    """The text that opens the reasoning."""
    reasoning_end_token: str = "</think>"
    """The text that closes the reasoning."""
    reasoning_suppress_header: str | None = Field(default=None, examples=["thought"])
    """Text to drop from the start of the reasoning."""
    tool_format: str | None = Field(default=None, examples=["mistral"])
    """The syntax in which the model writes tool calls, as docs/api/agents.md names it. Unset: the
    one that the template shows."""


class ModelConfig(ModelSettings, ModelChoice):
    pass


class DraftChoice(Section):
    """Where draft models are found."""

    draft_model_dir: Folders = Path("models")
    """The folder that holds a folder for each draft model, or a list as for model_dir."""


class DraftSettings(Section):
    """How a model speculates. Its tabby_config.yml and a load request can set these too."""

    draft_model_name: Name | None = Field(default=None, examples=["Llama-3.2-1B-Instruct-exl2"])
    """What guesses tokens for the model to check: a small model with the same tokenizer, an EAGLE-3
    head or Gemma 4's assistant."""
    draft_rope_scale: PositiveFloat = 1.0
    """rope_scale for the draft model."""
    draft_rope_alpha: Lower[PositiveFloat | Auto] | None = Field(default=None, examples=["auto"])
    """rope_alpha for the draft model."""
    draft_cache_mode: CacheMode = "FP16"
    """cache_mode for the draft model."""
    draft_gpu_split: Many[Size] = Field(default=[], examples=[[2, 0]])
    """gpu_split for the draft model."""
    draft_mode: Lower[Literal["model", "disabled", "mtp", "ngram"]] = "model"
    """Where guesses come from: model (draft_model_name, or else the model's own MTP head if
    there is room), mtp (the same, but the head must fit), ngram (earlier places in the context) or
    disabled. Without a draft model or head, a request may still ask for ngram."""
    draft_num_tokens: PositiveInt = Speculation().most_tokens
    """The most tokens that are guessed in a step, up to 15."""
    ngram_match_min: PositiveInt = 2
    """How many tokens must match earlier text before ngram guesses what followed them."""


class DraftModelConfig(DraftSettings, DraftChoice):
    pass


class Lora(Section):
    """An adapter to apply to every request."""

    name: Name | None = None
    scaling: float = 1.0


# TabbyAPI's sample has an entry without a name, which loads nothing.
Loras = Annotated[Many[Lora], AfterValidator(lambda loras: [lora for lora in loras if lora.name])]


class LoraConfig(Section):
    """Where adapters are found, which always apply, and the memory that they get."""

    lora_dir: Folder = Path("loras")
    """The folder that holds a folder for each adapter."""
    loras: Loras = Field(default=[], examples=[[{"name": "pirate", "scaling": 1.0}]])
    """Adapters to apply to every request, each with a name and a scaling."""
    max_loaded_loras: Annotated[int, Field(ge=1, le=256)] = 8
    """How many adapters stay in memory for requests that name one. A request for one more waits
    until another is out of use."""
    lora_reserve: Size = 0
    """MiB of GPU memory to keep for adapters, beyond what loras needs. They also use whatever the
    model leaves free."""
    download_loras: bool = False
    """Let a request name an adapter on the Hugging Face Hub, which is downloaded to lora_dir."""


class EmbeddingsConfig(Section):
    """Which embedding model and reranker are loaded, and on what device."""

    embedding_model_dir: Folders = Path("models")
    """The folder that holds a folder for each embedding model and reranker, or a list as for
    model_dir."""
    embeddings_device: Lower[Literal["cpu", "cuda", "auto"]] = "cpu"
    """Where the embedding model and the reranker run: cpu, cuda or auto."""
    embedding_model_name: Name | None = Field(default=None, examples=["all-MiniLM-L6-v2"])
    """The embedding model to load at the start."""
    rerank_model_name: Name | None = Field(default=None, examples=["ms-marco-MiniLM-L6-v2"])
    """The cross-encoder to load at the start, for /v1/rerank."""


class SamplingConfig(Section):
    """The server's defaults for sampling and logprobs."""

    override_preset: Name | None = Field(default=None, examples=["safe_defaults"])
    """A file in sampler_overrides/, less .yml, that sets or forces sampler values."""
    logprobs_mode: Lower[LogprobsMode] = "raw"
    """What logprobs describe unless the request says: raw, the model's own distribution, or
    processed, the one left after the samplers."""


class MemoryConfig(Section):
    """Where the cache keeps what the GPU has no room for."""

    host_cache_size: Lower[Size | Auto] = "auto"
    """GiB of host memory for each model's cached prompts, taken as needed and while it is free. 0
    is off. auto: half of the free memory, or 0 if the model itself runs in host memory."""
    disk_cache_dir: FolderOrOff = Field(default=None, examples=["cache"])
    """A folder in which cached prompts outlive restarts and unloads. Its files hold users'
    conversations. Unset: none."""
    disk_cache_size: Size = 20
    """GiB that all models together may keep in disk_cache_dir."""
    cuda_malloc_async: bool = True
    """Have torch allocate GPU memory through cudaMallocAsync."""
    sysmem_recurrent_cache: NonNegativeInt = 4096
    """MB of system memory for the saved states of recurrent models."""


class DeveloperConfig(Section):
    """Switches for debugging and unsupported setups."""

    unsafe_launch: bool = False
    """Use the exllamav2 kernel even if the installed version is not the supported one."""
    devices: Many[DeviceName] = Field(default=[], examples=[["cuda:0", "cuda:0"]])
    """The devices to use in place of the visible GPUs: cpu or cuda:N. One that is listed twice
    acts as two, each with half of its free memory, so that a split can be tried on one."""
    disable_request_streaming: bool = False
    """Answer a request for a stream with one plain reply."""
    realtime_process_priority: bool = False
    """Ask the system to run the server at its highest priority."""
    seqlog: bool = False
    """Also send the log to a Seq server."""
    seqlog_server_url: str = "http://localhost:5341"
    """The address of the Seq server."""
    seqlog_api_key: SecretStr | None = Field(default=None, examples=["your-seq-key"])
    """The key of the Seq server."""


class Config(Section):
    """All the settings, by their section in config.yml."""

    network: NetworkConfig = Field(default_factory=NetworkConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    draft_model: DraftModelConfig = Field(default_factory=DraftModelConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    embeddings: EmbeddingsConfig = Field(default_factory=EmbeddingsConfig)
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    memory: MemoryConfig = Field(default_factory=MemoryConfig)
    developer: DeveloperConfig = Field(default_factory=DeveloperConfig)


SECTIONS: dict[str, type[Section]] = {name: type(section) for name, section in Config()}
# No two sections share a key, which is why flags can leave the section out.
SECTION_OF = {key: name for name, section in SECTIONS.items() for key in section.model_fields}


class LoadSettings(ModelSettings, DraftSettings):
    """All the settings that belong to one load."""


def chosen(*sections: Section) -> dict[str, object]:
    """Returns the load settings that were set explicitly, even if to their defaults."""
    return {
        key: value
        for section in sections
        for key, value in section
        if key in section.model_fields_set and key in LoadSettings.model_fields
    }
