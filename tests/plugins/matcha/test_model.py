"""The model against the vectors measured on the original, and against a padded implementation.

Two rows of the vectors rest on the original's leak of padding into its decoder, so the plugin must not match
them: "only 16 frames unmasked", and the mel of "synthesis" (9 and 17 frames, padded to 12 and 20). The padded
implementation matches them with the leak on, and the plugin matches it with the leak off.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from benchmarks.padded_matcha import Padded, pad, seeded, seeded_weights

from graftwork import Packing, pack
from graftwork_audio.mels import Mel
from graftwork_matcha.alignment import search_durations, token_of_each_frame
from graftwork_matcha.clips import Clips
from graftwork_matcha.model import Batch, Draws, MatchaModel
from graftwork_matcha.settings import MatchaSettings, SynthesisOptions
from graftwork_matcha.synthesis import MAX_FRAMES, Sentence, _bounded, synthesise
from graftwork_matcha.upstream import convert_weights

TOKENS = torch.tensor([0, 50, 0, 83, 0, 54, 0, 57, 0])
VECTORS = {
    0: {
        "parameters": 18_204_193,
        "mean": [-0.5338, 0.6576, -2.1635],
        "log-durations": [-0.0546, -0.5544, -0.8427],
        "decoder": [-2.3318, 0.8556, 1.9500],
        "only 16 frames unmasked": [-2.2713, 0.8736, 2.0124],
        "euler": [-3.4608, 1.1706, 1.4630],
        "durations": [4, 1, 1, 1, 1, 1, 1, 9, 5],
        "losses": [3.4697, 1.8170, 2.4817],
        "frames": 9,
        "synthesis": [-6.1220, -5.0827, -0.8723],
    },
    109: {
        "parameters": 20_857_569,
        "mean": [-1.4989, 1.0721, -1.3003],
        "log-durations": [0.7138, 0.4449, 0.5679],
        "decoder": [0.4405, 0.3154, 1.5295],
        "only 16 frames unmasked": [0.1781, 0.7899, 2.4374],
        "euler": [-1.3894, 0.3995, 1.6091],
        "durations": [12, 1, 1, 1, 1, 1, 1, 5, 1],
        "losses": [0.6877, 2.0231, 2.4768],
        "frames": 17,
        "synthesis": [-8.0012, -5.4105, -6.0876],
    },
}


def near(values):
    return pytest.approx(values, abs=1e-3)


@pytest.mark.parametrize("speakers", VECTORS)
@torch.no_grad()
def test_the_parity_vectors(speakers):
    expected, weights, speaker = VECTORS[speakers], seeded_weights(speakers=speakers), torch.tensor([3])
    with torch.device("meta"):
        model = MatchaModel(MatchaSettings(), 178, Mel(), speakers, speakers > 0).eval()
    model.load_state_dict(convert_weights(weights), assign=True)
    noise, mel = seeded("noise", 1, 80, 24), seeded("mel", 1, 80, 24)
    z, y, time, frames = noise[0].T, mel[0].T, torch.tensor([0.3]), Clips([24])

    assert sum(parameter.numel() for parameter in model.parameters()) == expected["parameters"]
    means, log_durations, _, voices = model.encode(TOKENS, Clips([9]), speaker)
    assert means[1, :3].tolist() == near(expected["mean"])
    assert log_durations[:3].tolist() == near(expected["log-durations"])
    assert model.decoder(z, y, frames, time, voices)[5, :3].tolist() == near(expected["decoder"])
    assert model.flow(0.667 * z, y, frames, voices, 4)[5, :3].tolist() == near(expected["euler"])
    assert search_durations(means, Packing([9]), y, Packing([24])).tolist() == expected["durations"]
    sums = model.losses(Batch(TOKENS, Packing([9]), y, Packing([24]), speaker), Draws([range(24)], time, z))
    assert [sums["duration"] / 9, sums["prior"] / y.numel(), sums["flow"] / y.numel()] == near(expected["losses"])
    (speech,) = synthesise(model, [Sentence(TOKENS.tolist(), 3)], SynthesisOptions(steps=4, temperature=0))
    assert len(speech.mel) == expected["frames"]

    def padded_synthesis(leaks):
        aligned, mask = pad([speech.means], 4)
        x = torch.zeros_like(aligned)
        for step in range(4):
            x = x + Padded(weights, leaks).decode(x, aligned, mask, torch.tensor([step / 4]), speaker) / 4
        return x[0].T[: len(speech.mel)]

    leaked = Padded(weights, leaks=True).decode(noise, mel, pad([y[:16]], 24)[1], time, speaker)
    assert leaked[0, :3, 5].tolist() == near(expected["only 16 frames unmasked"])
    assert (padded_synthesis(leaks=True)[5, :3] * 2.116101 - 5.536622).tolist() == near(expected["synthesis"])
    torch.testing.assert_close(speech.mel, padded_synthesis(leaks=False), atol=1e-3, rtol=0)


def small_pair():
    weights = seeded_weights(speakers=3, width=16, inner=24, layers=2, duration=8, decoder=32, attended=16, bins=6)
    widths = {"encoder_width": 16, "duration_width": 8, "decoder_width": 32, "decoder_head_width": 8}
    model = MatchaModel(
        MatchaSettings(**widths, encoder_feed_forward=24, encoder_layers=2), 178, Mel(bins=6), 3, True
    ).eval()
    model.load_state_dict(convert_weights(weights))
    return model, weights


def clips(lengths):
    torch.manual_seed(0)
    tokens = [torch.randint(178, (max(1, length // 3),)) for length in lengths]
    mels, noises = ([torch.randn(length, 6) for length in lengths] for _ in range(2))
    return tokens, mels, torch.arange(len(lengths)) % 3, torch.rand(len(lengths)), noises


def losses(model, tokens, mels, speakers, time, noises, windows=None):
    windows = windows or [range(len(mel)) for mel in mels]
    return model.losses(Batch(*pack(tokens), *pack(mels), speakers), Draws(windows, time, torch.cat(noises)))


@pytest.mark.parametrize("lengths", [[13, 1, 24, 2, 7], [131, 6, 150]], ids=["short", "long"])
def test_losses_and_gradients_equal_the_padded_implementation_s(lengths):
    (model, weights), data = small_pair(), clips(lengths)
    expected = Padded({name: weight.requires_grad_() for name, weight in weights.items()}).losses(*data)
    counts = {"duration": sum(map(len, data[0])), "prior": 6 * sum(lengths), "flow": 6 * sum(lengths)}
    found = {name: total / counts[name] for name, total in losses(model, *data).items()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    (sum(found.values()) + sum(expected.values())).backward()
    gradients = convert_weights({name: weight.grad for name, weight in weights.items()})
    torch.testing.assert_close({n: p.grad for n, p in model.named_parameters()}, gradients, atol=2e-4, rtol=1e-3)


def test_a_clip_s_result_does_not_depend_on_its_batch():
    (model, _), data = small_pair(), clips([9, 140, 4])
    alone = [losses(model, *(part[i : i + 1] for part in data)) for i in range(3)]
    torch.testing.assert_close(losses(model, *data), {name: sum(each[name] for each in alone) for name in alone[0]})

    sentences = [Sentence(tokens.tolist(), speaker) for speaker, tokens in enumerate(data[0])]
    together, apart = (list(synthesise(model, sentences, SynthesisOptions(batch_size=size))) for size in (3, 1))
    torch.testing.assert_close([s.mel for s in together], [s.mel for s in apart], atol=1e-4, rtol=0)


def test_a_window_crops_mel_and_alignment_after_the_search():
    (model, _), (tokens, mels, speakers, time, noises) = small_pair(), clips([5, 30])
    windows = [range(5), range(11, 19)]
    found = losses(model, tokens, mels, speakers, time, [noises[0], noises[1][:8]], windows)
    assert found["duration"] == losses(model, tokens, mels, speakers, time, noises)["duration"]

    means = model.encode(torch.cat(tokens), Clips([1, 10]), speakers)[0]
    aligned = means.repeat_interleave(search_durations(means, Packing([1, 10]), *pack(mels)), 0)
    density = torch.distributions.Normal(aligned, 1).log_prob(torch.cat(mels))
    torch.testing.assert_close(found["prior"], -density[:5].sum() - density[16:24].sum())


@torch.no_grad()
def test_the_shortcut_alone_carries_noise_to_a_gaussian_around_the_means():
    torch.manual_seed(0)
    sizes = {"encoder_width": 8, "encoder_layers": 1, "decoder_width": 8, "decoder_middle": 0}
    model = MatchaModel(MatchaSettings(**sizes, shortcut=True), 5, Mel(bins=6), 0, False).eval()
    noise, means = torch.randn(2, 9, 6)
    torch.testing.assert_close(model.flow(noise, means, Clips([9]), None, 100), means + noise / 4, atol=0.03, rtol=0)


def test_mixed_precision_stays_near_full():
    (model, _), data = small_pair(), clips([13, 24, 7])
    with torch.autocast("cpu", torch.bfloat16):
        mixed = losses(model, *data)
    torch.testing.assert_close(mixed, losses(model, *data), atol=0, rtol=0.1)
    sum(mixed.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_search_finds_the_best_of_all_paths():
    torch.manual_seed(0)
    sizes = [(1, 1), (1, 5), (4, 4), (3, 9), (5, 11)]
    means, mels = ([torch.randn(size[side], 3) for size in sizes] for side in (0, 1))
    expected = []
    for mean, mel in zip(means, mels, strict=True):
        cuts = itertools.combinations(range(1, len(mel)), len(mean) - 1)
        paths = [torch.tensor([0, *cut, len(mel)]).diff() for cut in cuts]
        expected += min(paths, key=lambda path: F.mse_loss(mean.repeat_interleave(path, 0), mel)).tolist()
    assert search_durations(*pack(means), *pack(mels)).tolist() == expected


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_ties_and_nan_still_give_a_path(value):
    durations = search_durations(torch.full((3, 2), value), Packing([3]), torch.zeros(7, 2), Packing([7]))
    assert durations.tolist() == [1, 1, 5]


def test_fractional_durations():
    assert token_of_each_frame(torch.tensor([1.5, 0.5, 0.5, 2.0])).tolist() == [0, 0, 2, 3]
    assert token_of_each_frame(torch.tensor([0.1, 0.1])).tolist() == [0]


def test_a_runaway_sentence_is_bounded_with_a_warning(capsys):
    assert _bounded(torch.full((100,), 1000.0)).sum() == pytest.approx(MAX_FRAMES)
    assert "would last 100,000 frames" in capsys.readouterr().err
