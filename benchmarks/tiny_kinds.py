"""A tiny random model of any kind that transformers has, made by shrinking its default config."""

import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 320
_MOST_WEIGHTS = 40 * 10**6
# By value, the entries that get it where a config has them.
_SIZES = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size
        encoder_hash_byte_group_vocab shape_vocab_size""",
    128: """intermediate_size ffn_dim n_inner d_ff dim_ff dff d_inner encoder_ffn_dim
        decoder_ffn_dim ffn_hidden_size intermediate_size_mlp feed_forward_size
        dense_intermediate_size prefix_dense_intermediate_size mamba_d_ssm max_position_embeddings
        n_positions first_dense_intermediate_size mlp_only_intermediate_size""",
    64: """hidden_size d_model n_embd emb_dim embed_dim embedding_size dim lru_width embedding_dim
        word_embed_proj_dim attention_hidden_size input_embedding_size output_embedding_size
        hidden_size_global""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank
        o_lora_rank hidden_size_per_layer_input share_expert_dim moe_latent_size
        shared_experts_intermediate_size""",
    16: """head_dim d_head dim_head kv_channels d_kv v_head_dim index_head_dim global_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim attention_head_size
        swa_head_dim swa_v_head_dim chunk_size mamba_chunk_size linear_head_dim qk_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads n_mamba_heads
        state_size mamba_d_state ssm_state_size index_topk""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads zero_expert_num
        num_decoder_attention_heads num_encoder_attention_heads linear_num_heads
        swa_num_attention_heads swa_num_key_value_heads""",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts o_groups",
    1: """n_shared_experts n_group num_expert_group topk_group n_groups
        mamba_n_groups first_k_dense_replace""",
    0: "num_kv_shared_layers",
}
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth
    num_decoder_layers num_encoder_layers num_blocks""".split()  # noqa: SIM905
_BY_NAME = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = ("head_dim", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
# What the shrinking gets wrong, or the default config lacks.
_BY_KIND_OF_BLOCK = {"full_attention": {"rope_type": "default", "rope_theta": 10000.0}}
_HYBRID = ["linear_attention", "hybrid", "linear_attention", "hybrid"]
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_SPECIAL: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": _BY_KIND_OF_BLOCK},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "gemma3n_text": {"intermediate_size": 128},
    "kolibri1_1": {"index_layers": [], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 48},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _HYBRID, "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": _HYBRID, "hybrid_layer_ids": [1, 3], "mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def save_tiny(kind: str, folder: Path) -> Any:
    """Returns the model. It raises if no shrunken config makes one that runs."""
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    failures = []
    for settings in _attempts(kind, model_class):
        try:
            model = _build(model_class, settings)
        except Exception as error:  # noqa: BLE001 - the next config may do
            failures.append(error)
        else:
            model.save_pretrained(folder)
            _tokenizer().save_pretrained(folder)
            return model
    raise failures[0]


def _attempts(kind: str, model_class: Any) -> Iterator[dict[str, Any]]:
    usual = model_class.config_class().to_dict()
    for depth in (4, None):
        for keeps_lists in (True, False):
            yield _shrunken(usual, depth, keeps_lists) | _SPECIAL.get(kind, {})


def _shrunken(config: dict[str, Any], depth: int | None, keeps_lists: bool) -> dict[str, Any]:
    """A list with an entry for each block is cut, or left for the config to make anew."""
    depths = {config.get(name) for name in _DEPTHS if isinstance(config.get(name), int)}
    shrunken = {}
    for name, value in config.items():
        is_number = type(value) is int
        if isinstance(value, dict) and "config" in name and name != "per_layer_config":
            value = _shrunken(value, depth, keeps_lists)
        elif name == "per_layer_config" and value:
            value = {
                key: _shrunken(x, depth, True)
                for key, x in value.items()
                if int(key) < (depth or 99)
            }
        elif name == "head_dim" and "qk_rope_head_dim" in config:
            value = _BY_NAME["qk_rope_head_dim"]
        elif name in _BY_NAME and (
            (is_number and value > 0) or (value is None and name in _NEEDED)
        ):
            value = _BY_NAME[name]
        elif name in _DEPTHS and is_number and depth:
            value = min(value, depth)
        elif name.endswith(("token_id", "token_index")) and is_number and value >= VOCABULARY:
            value = VOCABULARY - 1 - sum(name.encode()) % 16
        elif name == "eos_token_id" and isinstance(value, list):
            value = VOCABULARY - 1
        elif name == "mrope_section":
            value = [2, 3, 3]
        elif name == "is_decoder":
            value = True
        elif isinstance(value, list) and len(value) in depths:
            if not keeps_lists:
                continue
            value = value[:depth]
        shrunken[name] = value
    return shrunken


def _build(model_class: Any, settings: dict[str, Any]) -> Any:
    config = model_class.config_class.from_dict(settings)
    with torch.device("meta"):
        weights = model_class(config).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"the shrunken config still has {weights} weights")
    torch.manual_seed(0)
    model = model_class(config).eval()
    # The stock start has tiny matrices, or zeros, beside which a mix-up would not show.
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and min(weight.shape[-2:]) >= 4 and "A_log" not in name:
            weight.data.normal_(std=0.1)
    with torch.no_grad():
        if model(torch.randint(20, 100, (2, 24)), use_cache=False).logits.isnan().any():
            raise ValueError("its logits are not finite")
    return model


def _tokenizer() -> Any:
    """One token a character."""
    symbols = ["<pad>", "</s>", "<s>", "<unk>", *string.printable]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>")
