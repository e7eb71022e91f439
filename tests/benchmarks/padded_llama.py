"""The stack of a `text2semantic` model as transformers' Llama, with the same weights."""

import torch


def llama_like(model):
    from transformers import LlamaConfig, LlamaForCausalLM

    stack, shape = model.slow, model.slow.shape
    config = LlamaConfig(
        vocab_size=model.embeddings.num_embeddings,
        hidden_size=shape.width,
        intermediate_size=shape.feed_forward,
        num_hidden_layers=len(stack.layers),
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        rms_norm_eps=shape.norm_eps,
        max_position_embeddings=4096,
    )

    def in_halves(rows):  # transformers turns feature i with i + E / 2, not with its neighbour
        return rows.view(-1, shape.head_width // 2, 2, shape.width).transpose(1, 2).flatten(0, 2)

    weights = {"model.embed_tokens": model.embeddings.weight, "model.norm": stack.norm.weight}
    for number, block in enumerate(stack.layers):
        sizes = [heads * shape.head_width for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        query, key, value = block.attention.wqkv.weight.split(sizes)
        own = {
            "self_attn.q_proj": in_halves(query),
            "self_attn.k_proj": in_halves(key),
            "self_attn.v_proj": value,
            "self_attn.o_proj": block.attention.wo.weight,
            "mlp.gate_proj": block.feed_forward.w1.weight,
            "mlp.up_proj": block.feed_forward.w3.weight,
            "mlp.down_proj": block.feed_forward.w2.weight,
            "input_layernorm": block.attention_norm.weight,
            "post_attention_layernorm": block.ffn_norm.weight,
        }
        weights |= {f"model.layers.{number}.{name}": weight for name, weight in own.items()}
    with torch.device(model.output.weight.device):
        llama = LlamaForCausalLM(config)
    llama.load_state_dict({f"{name}.weight": w for name, w in (weights | {"lm_head": model.output.weight}).items()})
    return llama
