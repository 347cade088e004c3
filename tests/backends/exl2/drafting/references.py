"""Draft heads made of Transformers' own layers, wired as vLLM wires them, with no cache.

Each has `tensors`, as its checkpoints name them, and `guesses`: the logits of each draft token.
"""

from copy import deepcopy

import torch
import transformers
from torch import nn


def randomised(module, offset=0):
    """Gives it weights far from their defaults, so that a skipped norm shows."""
    for name, weight in module.named_parameters():
        weight.data.normal_(*((1 - offset, 0.3) if "norm" in name else (0, 0.1)))
    for name, buffer in module.named_buffers():
        if "layer_scalar" in name:
            buffer.uniform_(0.5, 0.9)
    return module.eval()


class Recurring(nn.Module):
    """A head that attends to its own rows: one for each known token, then one for each guess."""

    @torch.no_grad()
    def guesses(self, model, tokens, drafts):
        ids = torch.tensor([[*tokens, *drafts]])
        result = model(ids[:, : len(tokens) - 1], output_hidden_states=True)
        states, logits = self.states_of(result.hidden_states), []
        for _ in drafts:
            hidden, own = self(self.embed(model, ids[:, 1 : states.shape[1] + 1]), states)
            states = torch.cat([states, own[:, -1:]], dim=1)
            logits.append(self.logits(model, hidden[0, -1]))
        return torch.stack(logits)

    def embed(self, model, ids):
        return model.get_input_embeddings()(ids)


class Mtp(Recurring):
    def __init__(self, model):
        super().__init__()
        decoder, config = model.get_decoder(), deepcopy(model.config.get_text_config())
        self.is_qwen, self.index = "qwen" in config.model_type, config.num_hidden_layers
        config.num_hidden_layers, config.first_k_dense_replace = 1, 0
        config.layer_types, config.mlp_layer_types = ["full_attention"], ["sparse"]
        self.body, size = type(decoder)(config), config.hidden_size
        del self.body.embed_tokens
        self.enorm, self.hnorm = (type(decoder.norm)(size, config.rms_norm_eps) for _ in "eh")
        self.eh_proj = nn.Linear(2 * size, size, bias=False)

    def states_of(self, hidden_states):
        return hidden_states[-1]

    def forward(self, embedded, states, **inputs):
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(states)], dim=-1))
        hidden = self.body(inputs_embeds=joined, use_cache=False, **inputs).last_hidden_state
        return hidden, hidden

    def logits(self, model, hidden):
        return model.lm_head(hidden)

    def tensors(self):
        names = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        root, names = "mtp", names | {"body.layers.0": "layers.0", "body.norm": "norm"}
        if not self.is_qwen:
            root, names = f"model.layers.{self.index}", {"body.layers.0.": ""}
            names["body.norm"] = "shared_head.norm"
        tensors = {}
        for key, tensor in self.state_dict().items():
            for old, new in names.items():
                key = key.replace(old, new)
            tensors[f"{root}.{key}"] = tensor
        return tensors


class Eagle3(Recurring):
    """With `speculators`, it is as that library writes one, and has every option on."""

    def __init__(self, model, speculators):
        super().__init__()
        main, size = model.config, model.config.hidden_size
        self.speculators, layers = speculators, main.num_hidden_layers
        self.taps = (0, 1, layers) if speculators else (2, layers // 2, layers - 3)
        # Transformers gives the last stream only after its norm.
        model.model.norm.register_forward_pre_hook(lambda _, x: setattr(self, "last", x[0]))
        self.llama = transformers.LlamaConfig(
            hidden_size=size,
            intermediate_size=160,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            vocab_size=main.vocab_size,
            max_position_embeddings=64,
        )
        body = transformers.LlamaModel(self.llama)
        self.rotary_emb, self.midlayer, self.norm = body.rotary_emb, body.layers[0], body.norm
        for name in "q_proj", "k_proj", "v_proj":
            columns = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * size, columns, bias=False))
        self.midlayer.hidden_norm = deepcopy(self.norm)
        self.fc, self.lm_head = nn.Linear(3 * size, size, False), nn.Linear(size, 128, False)
        self.register_buffer("d2t", torch.arange(128))  # so it has the even ids
        if speculators:
            self.embed_tokens = body.embed_tokens
            self.fc_norm = nn.ModuleList(deepcopy(self.norm) for _ in self.taps)

    def embed(self, model, ids):
        return self.embed_tokens(ids) if self.speculators else super().embed(model, ids)

    def states_of(self, hidden_states):
        streams = [(*hidden_states[:-1], self.last)[layer] for layer in self.taps]
        if self.speculators:
            streams = [norm(x) for norm, x in zip(self.fc_norm, streams, strict=True)]
        return self.fc(torch.cat(streams, dim=-1))

    def forward(self, embedded, states):
        layer, length = self.midlayer, states.shape[1]
        normed = layer.hidden_norm(states)
        x = torch.cat([layer.input_layernorm(embedded), normed], dim=-1)
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        mixed, _ = layer.self_attn(x, self.rotary_emb(x, torch.arange(length)[None]), mask)
        residual = (normed if self.speculators else states) + mixed
        residual = residual + layer.mlp(layer.post_attention_layernorm(residual))
        return self.norm(residual), self.norm(residual) if self.speculators else residual

    def logits(self, model, hidden):
        logits = torch.full((model.config.vocab_size,), -torch.inf)
        logits[:256:2] = self.lm_head(hidden)
        return logits

    def tensors(self):
        layer = "layers.0" if self.speculators else "midlayer"
        return {key.replace("midlayer", layer): t for key, t in self.state_dict().items()}

    def config(self):
        llama, own = self.llama.to_dict(), {"draft_vocab_size": 128}
        if not self.speculators:
            return llama | own | {"architectures": ["LlamaForCausalLM"]}
        own |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        own |= {"eagle_aux_hidden_state_layer_ids": self.taps, "target_hidden_size": None}
        return own | {"transformer_layer_config": llama, "fc_norm": True, "norm_output": True}


class Assistant(nn.Module):
    def __init__(self, model, clusters):
        super().__init__()
        text = model.config.get_text_config().to_dict()
        text |= {"hidden_size": 64, "num_attention_heads": 2, "final_logit_softcapping": None}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        config = transformers.Gemma4AssistantConfig(
            text_config=text | {"num_kv_shared_layers": 0},
            backbone_hidden_size=model.config.hidden_size,
            use_ordered_embeddings=clusters,
            num_centroids=20,
            centroid_intermediate_top_k=12,
        )
        self.assistant = transformers.Gemma4AssistantForCausalLM(config)
        if clusters:
            self.assistant.masked_embedding.token_ordering.copy_(torch.randperm(text["vocab_size"]))

    @torch.no_grad()
    def guesses(self, model, tokens, drafts):
        known, embed = torch.tensor([tokens[:-1]]), model.get_input_embeddings()
        result = model(known, output_hidden_states=True, return_shared_kv_states=True)
        state, caches, logits = result.hidden_states[-1][:, -1:], {**result.shared_kv_states}, []
        window = model.config.sliding_window
        caches["sliding_attention"] = [it[:, :, -window:] for it in caches["sliding_attention"]]
        for token in [tokens[-1], *drafts[:-1]]:
            own = self.assistant(
                inputs_embeds=torch.cat([embed(torch.tensor([[token]])), state], dim=-1),
                position_ids=torch.tensor([[len(tokens) - 2]]),
                shared_kv_states=caches,
            )
            state, row = own.last_hidden_state, own.logits[0, 0]
            is_limited = self.assistant.masked_embedding is not None
            logits.append(row.masked_fill((row == row.min()) & is_limited, -torch.inf))
        return torch.stack(logits)

    def tensors(self):
        return {key: t for key, t in self.assistant.state_dict().items() if "lm_head" not in key}

    def config(self):
        return self.assistant.config.to_dict() | {"architectures": ["Gemma4AssistantForCausalLM"]}
