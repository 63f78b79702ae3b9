"""The names and settings under which `transformers` knows the baseline."""

from typing import Any

from .architectures.transformer import TransformerLM
from .layers.ops import RMS_EPS, ROPE_BASE

_TOP = {"embedding": "embed_tokens", "final_gain": "norm"}
_IN_LAYER = {
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "attention_gain": "input_layernorm",
    "ffn_gain": "post_attention_layernorm",
}


def tensor_name(ours: str) -> str:
    layer, _, name = ours.rpartition(".")
    return f"model.{layer}.{_IN_LAYER[name]}.weight" if layer else f"model.{_TOP[name]}.weight"


def settings(model: TransformerLM, context: int, end_of_text: int) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": model.config.width,
        "intermediate_size": model.ffn_width,
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": model.config.heads,
        "head_dim": model.config.head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": RMS_EPS,
        "rope_theta": float(ROPE_BASE),
        "tie_word_embeddings": True,
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_text,
        "dtype": "float32",
    }
