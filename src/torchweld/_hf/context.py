"""How many tokens a model's config allows in one sequence."""

from transformers import PreTrainedConfig


def context_length(config: PreTrainedConfig) -> int | None:
    """`max_position_embeddings`, or what YaRN stretches the context to if that is more. None if neither is given."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [max(getattr(config, "max_position_embeddings", None) or 0, 0)]  # XLNet says -1
    for each in (rope, *rope.values()):  # some models have one set for each type of layer
        if isinstance(each, dict) and each.get("rope_type") == "yarn" and each.get("factor"):
            lengths.append(int(each["factor"] * each.get("original_max_position_embeddings", lengths[0])))
    return max(lengths) or None
