"""Runs the server's own startup code, as far as it goes without side effects."""

from dataclasses import replace

from loguru import logger

from backends.embeddings.client import require_library
from backends.manager.names import ModelNames
from backends.manager.starter_model import choose_model
from common.config import Config
from common.config.inactive import warn_of_inactive_keys
from common.config.setup import setup_at_start, setups_to_preload
from common.errors import LoadError
from common.protocol.adapters import find_adapter, stack_bytes
from common.protocol.loading import LoadOptions
from common.templating.templates import find_template
from common.tokenization.tokenizer import Tokenizer
from endpoints.app import create_app
from endpoints.dependencies.keys import KEY_FILE, has_key_file, load_keys
from endpoints.dependencies.state import AppState
from endpoints.http.listening import address_of, listen


def check_server(config: Config) -> None:
    """Checks the keys, the preset, the port and the pooling models. Raises ConfigError."""
    warn_of_inactive_keys(config)
    if config.network.disable_auth:
        logger.info("Keys are off.")
    elif has_key_file(KEY_FILE):
        load_keys(KEY_FILE)
    else:
        logger.info("The start makes keys, in {}", KEY_FILE.absolute())
    app = create_app(AppState(config, keys=None))  # it reads the preset
    with listen(config.network.host, config.network.port) as listener:
        logger.info("{} is free.", address_of(listener))
    for pooling in (app.state.embeddings, app.state.reranking):
        try:
            if name := pooling.configured:
                pooling.find(name)
                require_library()
        except LoadError as error:
            logger.warning("There will be no {}. {}", pooling.service, error)


def check_model(config: Config) -> None:
    """Checks that the chosen model would load and fit. Raises ConfigError and LoadError."""
    name = choose_model(config, has_config_file=True)  # or it would fetch the starter model
    ModelNames(config, served=None).warn_of_broken_aliases()
    for other in setups_to_preload(config, name):
        logger.info("{} is loaded too, into the memory that is left.", other.options.name)
    if name is None:
        logger.info("No model is chosen. To see whether one fits, name it with --model-name.")
        describe_kernels(config)
        return
    setup = setup_at_start(config, name)
    logger.info("{} is in {}", name, setup.options.folder.absolute().parent)
    _check_weights(setup.options, config)
    if template := find_template(setup.options.folder, setup.prompt_template):
        logger.info("Chat template: {}", template.name)
    else:
        logger.warning("It has no chat template. For chat, name one in model.prompt_template.")
    logger.info("It fits.")


def describe_kernels(config: Config) -> None:
    """Logs the kernel that each device would use for a quantised model, and why."""
    from backends.exl2.kernels.choice import KernelChooser
    from backends.exl2.kernels.devices import on_device, visible_devices

    for device in dict.fromkeys(visible_devices(config.developer.devices)):
        chooser = KernelChooser(device, config.model.kernel, config.developer.unsafe_launch)
        try:
            with on_device(device):
                name = chooser.for_matrices().name
        except LoadError as error:  # with no model to load, it does not stop the start
            logger.warning("{}", error)
        else:
            logger.info(
                "Kernel on {} for a quantised model: {} ({}).", device, name, chooser.reasons
            )


def _check_weights(options: LoadOptions, config: Config) -> None:
    import torch

    from backends.engine.speculation.draft_proposer import check_tokenizers
    from backends.exl2.drafting import is_draft_head
    from backends.exl2.lora.peft import read_stack
    from backends.exl2.memory.load_plan import plan_load

    lora = config.lora
    loras = tuple(find_adapter(lora.lora_dir, it.name or "", it.scaling) for it in lora.loras)
    reserve = options.adapter_reserve + stack_bytes(loras)
    main = plan_load(replace(options, adapter_reserve=reserve)).main
    for part in main.parts:
        # A build of torch that lacks code for a card fails only here, at its first kernel.
        torch.ones(1, device=part.kernels.ops.device).item()
    tokenizer = Tokenizer(options.folder)
    if (draft := options.speculation.draft) and not is_draft_head(draft):
        check_tokenizers(tokenizer, Tokenizer(draft.folder), draft.name)
    if loras:
        read_stack(loras, main.model.shape)
