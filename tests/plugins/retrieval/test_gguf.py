import shutil

import gguf
import numpy as np
import pytest
import transformers
from jobs.retrieval import pairs

from graftwork import UserError


def test_the_file_has_llama_cpps_names_and_tokens(train, base, tmp_path):
    run = train(pairs(), "train.steps=0")
    assert run.export("gguf", tmp_path / "model.gguf") < (0.02 if shutil.which("llama-embedding") else 1e-5)
    reader, names = gguf.GGUFReader(tmp_path / "model.gguf"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    stored = {tensor.name: tensor.data for tensor in reader.tensors}
    original = transformers.AutoModel.from_pretrained(base, add_pooling_layer=False).state_dict()
    original["embeddings.position_embeddings.weight"] += original["embeddings.token_type_embeddings.weight"][0]
    original["embeddings.token_type_embeddings.weight"].zero_()
    expected = {names.get_name(name, [".weight", ".bias"]): weight for name, weight in original.items()}
    assert stored.keys() == expected.keys() and all(np.array_equal(stored[name], expected[name]) for name in stored)
    tokens = reader.fields["tokenizer.ggml.tokens"].contents()
    assert (tokens[2], tokens[5], tokens[-1]) == ("[CLS]", "▁a", "9")
    assert reader.fields["bert.pooling_type"].contents() == gguf.PoolingType.MEAN


@pytest.mark.parametrize("setting", ["task.projection=8", "task.pooling=max", "task.separate_towers=true"])
def test_what_the_format_cannot_hold_is_refused(setting, train, tmp_path):
    with pytest.raises(UserError, match="do not offer it"):
        train(pairs(), "train.steps=0", setting).export("gguf", tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()
