"""A tiny model of any causal architecture in transformers, made by shrinking its default config."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from torchweld import LLM, SamplingParams

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, LAYERS = 260, 4
PAGED, SLOTS, OWN_ATTENTION, GENERAL = "Tuned", "Recurrent", "Own attention", "General"
GATED_DELTA = "Gated DeltaNet"
PROMPTS = [[5], list(range(10, 60)), [7, 200, 31], [*range(10, 45), 9], list(range(90, 73, -1))]
_NEW, _MOST_WEIGHTS = 8, 20_000_000

_FIELDS_BY_VALUE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    96: """intermediate_size ffn_dim d_ff n_inner dff d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff
        intermediate_size_mlp dense_intermediate_size feed_forward_size mlp_dim""",
    64: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width
        attention_hidden_size input_embedding_size output_embedding_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        q_lora_rank kv_lora_rank moe_shared_expert_intermediate_size expert_intermediate_size global_head_dim""",
    20: "sliding_window attention_chunk_size attention_window_size window_size sliding_window_size",
    16: """head_dim v_head_dim d_kv d_head dim_head kv_channels linear_key_head_dim linear_value_head_dim mamba_d_head
        mamba_head_dim mamba_chunk_size chunk_size hidden_size_per_layer_input index_head_dim swa_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads state_size mamba_d_state
        ssm_state_size laurel_rank""",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers encoder_layers
        num_encoder_layers num_blocks""",
    2: """num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads
        depth index_n_heads num_kv_heads swa_num_key_value_heads zero_expert_num""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers num_kv_shared_layers",
}
_FOURS = """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
    num_decoder_attention_heads num_encoder_attention_heads num_experts num_local_experts n_routed_experts
    moe_num_experts linear_num_value_heads swa_num_attention_heads"""
_SIZES = {name: value for value, names in _FIELDS_BY_VALUE.items() for name in names.split()}
_SIZES |= dict.fromkeys(_FOURS.split(), 4)
_SIZES |= {"initializer_range": 0.15, "init_std": 0.15, "is_decoder": True}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_HYBRID = ["linear_attention", "full_attention"] * 2
# Where the defaults give no model, or none with every sort of layer.
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def _sizes(default):
    """The fields that `default` has, shrunk. A list by layer keeps an entry of each sort."""
    fields, own = {each.name for each in dataclasses.fields(default)}, {}
    depth = getattr(default, "num_hidden_layers", None)
    for name in fields:
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            own[name] = type(value)(**_sizes(value))
        elif isinstance(value, list | tuple) and len(value) == depth and depth > LAYERS:
            sorts = [each for index, each in enumerate(value) if each not in value[:index]]
            own[name] = (sorts * LAYERS)[:LAYERS]
        elif name in _SIZES and not isinstance(value, list | tuple) and (value or name in ("head_dim", "is_decoder")):
            own[name] = _SIZES[name]
        elif name.endswith(("token_id", "token_index", "pad_index")) and isinstance(value, int | list):
            own[name] = 1 if name.startswith("pad") else VOCABULARY - 1
    if "kv_lora_rank" in fields:
        own |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in own else {})
    return own


def tiny(kind):
    """Raises if the sizes do not suit the architecture."""
    default = transformers.AutoConfig.for_model(kind)
    config = type(default)(**copy.deepcopy(_sizes(default) | _OWN.get(kind, {})))
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if count > _MOST_WEIGHTS:
        raise ValueError(f"it still has {count} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for weight in model.parameters():  # some start at zero, which would hide their layers
        weight += 0.05 * torch.randn_like(weight)
    model.generation_config = transformers.GenerationConfig(pad_token_id=1)
    return model


def greedy_answers(model):
    prompts = [torch.tensor([each], device=model.device) for each in PROMPTS]
    outputs = [model.generate(each, attention_mask=torch.ones_like(each), max_new_tokens=_NEW) for each in prompts]
    return [output[0, len(prompt) :].tolist() for output, prompt in zip(outputs, PROMPTS, strict=True)]


def engine(model, **options):
    """Its steps mix decode tokens with chunks of prompts."""
    return LLM(model, **{"max_model_len": 128, "max_num_seqs": 3, "max_num_batched_tokens": 24} | options)


def answers(llm):
    results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=_NEW), use_tqdm=False)
    return [each.outputs[0].token_ids for each in results]


def path_of(llm):
    """With the reason, less any error that it quotes."""
    steps = type(llm._engine.executor._steps).__name__
    reasons = [each.reason for each in llm.report.missed if each.fusion == "attention" and ": " in each.reason]
    if path := {"PackedSteps": PAGED, "GatedDeltaSteps": GATED_DELTA, "RecurrentSteps": SLOTS}.get(steps):
        return path, ""
    reason = (
        reasons[0].partition(": ")[2].partition(" (")[0] if reasons else "it takes positions from its cache's length"
    )
    return GENERAL if steps == "GeneralSteps" else OWN_ATTENTION, reason
