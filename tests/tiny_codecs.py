"""Tiny random neural codecs, saved as a user's model folder would be."""

import numpy as np
import torch
import transformers

ATTENTION = {"num_hidden_layers": 1, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
SEMANTIC = {"model_type": "wav2vec2-bert", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TINY = {
    "encodec": {"hidden_size": 16, "num_filters": 4, "codebook_size": 64, "num_lstm_layers": 1},
    "mimi": ATTENTION
    | {"hidden_size": 16, "num_filters": 4, "codebook_size": 64, "codebook_dim": 8, "num_quantizers": 4}
    | {"vector_quantization_hidden_dimension": 8, "upsample_groups": 16},
    "dac": {"encoder_hidden_size": 4, "decoder_hidden_size": 32, "n_codebooks": 4, "codebook_size": 64},
    "xcodec2": ATTENTION
    | {"hidden_size": 32, "head_dim": 16, "encoder_hidden_size": 2, "quantization_dim": 48}
    | {"semantic_model_config": SEMANTIC | {"num_hidden_layers": 1}},
}


def write_codec(folder, kind, **changes):
    """As they are initialised, these models give one code for every sound."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **TINY[kind] | changes))
    for name, tensor in model.state_dict().items():
        if name.endswith(("embed", "embed_sum")):
            tensor.normal_(std=0.3)
        elif name.endswith("bias"):
            tensor.zero_()
        elif tensor.ndim > 1 and name.endswith(("weight", "original1")):
            tensor.normal_(std=1.3 * tensor[0].numel() ** -0.5)
    if kind == "encodec":  # its encoder's outputs lie close together, so the first codes are put among them
        heard = model.encoder(torch.from_numpy(noise(64 * 320))[None, None])
        model.quantizer.layers[0].codebook.embed.copy_(heard[0].T.detach())
    model.save_pretrained(folder)
    return model.eval()


def noise(count):
    return np.random.RandomState(0).normal(0, 0.5, count).astype(np.float32)
