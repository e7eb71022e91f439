"""What an original checkpoint says beside its weights."""

import torch
from benchmarks.padded_matcha import seeded_weights

from graftwork import Assets
from graftwork_matcha.upstream import import_checkpoint


def test_what_is_not_taken_over_is_named(tmp_path, caplog):
    weights = seeded_weights(speakers=0, width=16, inner=8, layers=2, duration=8, decoder=16, attended=16)
    weights |= {"mel_mean": torch.tensor(-5.5), "mel_std": torch.tensor(2.0)}

    def warnings(hyper_parameters, **data):
        caplog.clear()
        content = {"state_dict": weights, "hyper_parameters": hyper_parameters, "datamodule_hyper_parameters": data}
        torch.save(content, tmp_path / "m.ckpt")
        import_checkpoint(tmp_path / "m.ckpt", Assets(tmp_path))
        return caplog.text

    assert not warnings({"cfm": {"sigma_min": 1e-4}, "prior_loss": True, "out_size": None})
    said = warnings(
        {"cfm": {"sigma_min": 0.1}, "use_precomputed_durations": True}, cleaners=["transliteration_cleaners"]
    )
    for name in ("cfm.sigma_min=0.1", "task.sigma_min", "use_precomputed_durations", "transliteration_cleaners"):
        assert name in said
