"""A miniature of each of Transformers' architectures that ends in a vocabulary."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

CLASSES = 97
_KINDS = {
    "causal": (transformers.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (
        transformers.AutoModelForSeq2SeqLM,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
    "masked": (transformers.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "speech": (
        transformers.AutoModelForSpeechSeq2Seq,
        auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    ),
    "vision": (
        transformers.AutoModelForImageTextToText,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
}
NAMES = [f"{kind}/{name}" for kind, (_, names) in _KINDS.items() for name in names]

_SIZES = {
    CLASSES: """vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size
        decoder_vocab_size""",
    32: """hidden_size d_model n_embd embedding_size emb_dim embed_dim dim word_embed_proj_dim
        intermediate_size ffn_dim d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size lru_width
        attention_hidden_size projection_dim""",
    16: "kv_lora_rank q_lora_rank image_size",
    8: """head_dim d_kv v_head_dim qk_rope_head_dim qk_nope_head_dim kv_channels d_head patch_size
        hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim mamba_d_state
        mamba_chunk_size ssm_state_size state_size chunk_size mamba_d_head mamba_n_heads
        mamba_head_dim mamba_num_heads global_head_dim""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads num_key_value_heads
        encoder_attention_heads decoder_attention_heads rotary_dim linear_num_key_heads
        linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    2: """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers
        decoder_layers depth num_experts_per_tok moe_topk moe_k eos_token_id""",
    1: "bos_token_id decoder_start_token_id n_group topk_group first_k_dense_replace",
    0: "pad_token_id num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_EVEN_IF_NONE = """vocab_size pad_token_id bos_token_id eos_token_id head_dim num_key_value_heads
    num_experts_per_tok n_routed_experts"""
_OWN = {
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0},
    "whisper": {"max_source_positions": 5, "suppress_tokens": None, "begin_suppress_tokens": None},
    "llava": {"image_token_index": CLASSES - 1, "vision_feature_layer": -1},
    "gemma3": {"image_token_index": CLASSES - 1, "mm_tokens_per_image": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(config):
    """Return the keywords that make a configuration and its parts small."""
    given = config.to_dict()
    small = {name: size for name, size in _SMALL.items() if name in given}
    small = {
        n: size for n, size in small.items() if type(given[n]) is int or n in _EVEN_IF_NONE.split()
    }
    if "use_cache" in given:
        small["use_cache"] = False
    if kinds := given.get("layer_types"):
        small["layer_types"] = [kinds[0], [*(k for k in kinds if k != kinds[0]), kinds[0]][0]]
    if config.is_encoder_decoder:
        small["decoder_start_token_id"] = 1
    if "kv_lora_rank" in small:
        small.pop("head_dim", None)
    for name in type(config).sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            small[name] = _shrunk(part) | (
                {"model_type": part.model_type} if part.model_type else {}
            )
    return small


def miniature(name):
    """Every parameter is moved, since a bias that starts at 0 would not show."""
    kind, name = name.split("/")
    keywords = _shrunk(transformers.AutoConfig.for_model(name)) | _OWN.get(name, {})
    config, build = transformers.AutoConfig.for_model(name, **keywords), _KINDS[kind][0].from_config
    with torch.device("meta"):
        if build(copy.deepcopy(config)).num_parameters() > 3e7:
            raise ValueError("it is not small")
    model = build(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def batch_for(model):
    ids = torch.randint(3, CLASSES - 1, (2, 9))
    batch = {"input_ids": ids, "labels": ids.index_fill(1, torch.tensor(7), -100)}
    config = model.config
    if model.main_input_name == "input_features":
        batch["input_features"] = torch.randn(2, getattr(config, "num_mel_bins", 80), 10)
        del batch["input_ids"]
    elif config.model_type in ("llava", "gemma3"):
        ids[:, 1:5] = CLASSES - 1
        batch["pixel_values"] = torch.randn(2, 3, 16, 16)
        batch |= (
            {"token_type_ids": (ids == CLASSES - 1).long()} if config.model_type == "gemma3" else {}
        )
    return batch
