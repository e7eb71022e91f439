"""Tiny random neural codecs, saved as a user's model folder would be."""

import json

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
TINY["neucodec"] = TINY["xcodec2"]


def write_snac(folder, **changes):
    """The 24 kHz model's rates and codebooks, with few channels."""
    import snac

    config = {"sampling_rate": 24000, "encoder_rates": [2, 4, 8, 8], "decoder_rates": [8, 8, 4, 2]}
    config |= {"vq_strides": [4, 2, 1], "attn_window_size": None, "encoder_dim": 2, "decoder_dim": 32} | changes
    torch.manual_seed(0)
    model = snac.SNAC(**config).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.zero_()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return model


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
