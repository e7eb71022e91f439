import numpy as np
import pytest
import torch
import transformers

from graftwork_hf import sampling
from graftwork_text2semantic.sampling import CodeSampler, SamplingOptions


def sampler(count, **options):
    return CodeSampler([np.array([row]) for row in range(count)], SamplingOptions(**options), torch.device("cpu"))


@pytest.fixture
def probabilities(monkeypatch):
    """The distribution that a draw is made from."""

    def of(logits, recent, options):
        made, real = [], sampling.probabilities
        monkeypatch.setattr(sampling, "probabilities", lambda *given: made.append(real(*given)) or made[-1])
        sampler(len(logits), **options.model_dump()).draw(logits, recent)
        return made[0]

    return of


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (8, 0.8), (99, 0.01)])
def test_the_distribution_is_transformers(top_k, top_p, probabilities):
    generator = torch.Generator().manual_seed(0)
    logits, recent = torch.randn(6, 20, generator=generator), torch.randint(20, (6, 9), generator=generator)
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(1.4),
        transformers.TemperatureLogitsWarper(0.6),
        transformers.TopKLogitsWarper(top_k or 20),
        transformers.TopPLogitsWarper(top_p),
    ]
    expected = transformers.LogitsProcessorList(steps)(recent, logits - logits.mean(1, keepdim=True)).softmax(1)
    options = SamplingOptions(temperature=0.6, top_k=top_k, top_p=top_p, repetition_penalty=1.4)
    torch.testing.assert_close(probabilities(logits, recent, options), expected)


@pytest.mark.parametrize("level", [-100, 20])
def test_the_penalty_does_not_depend_on_the_level_of_the_logits(level, probabilities):
    logits, options = torch.tensor([[3.0, 0.0, -3.0]]), SamplingOptions(temperature=1, top_p=1, repetition_penalty=1.5)
    expected = torch.tensor([[2.0, 0.0, -4.5]]).softmax(1)
    torch.testing.assert_close(probabilities(logits + level, torch.tensor([[0, 2]]), options), expected)


def test_draws_follow_the_distribution():
    chances = torch.tensor([0.0, 0.2, 0.0, 0.5, 0.3])
    earlier = torch.zeros(3000, 0, dtype=torch.long)
    drawn = sampler(3000, temperature=1, top_p=1).draw(chances.log().expand(3000, -1), earlier)
    torch.testing.assert_close(drawn.bincount() / 3000, chances, atol=0.03, rtol=0)
    assert set(drawn.tolist()) == {1, 3, 4}


def test_the_penalty_forgets_old_codes():
    logits, greedy = torch.tensor([[2.0, 1.9, -9.0]]), sampler(1, temperature=0, repetition_penalty=1.5)
    assert greedy.draw(logits, torch.tensor([[0] + [2] * 15])) == 1
    assert greedy.draw(logits, torch.tensor([[0] + [2] * 16])) == 0


@pytest.mark.parametrize(("temperature", "ended"), [(1, [0.2, 0.36, 0.488, 0.59]), (0, [0, 0, 0, 1])])
def test_an_end_that_is_never_the_likeliest_still_comes(temperature, ended):
    own = sampler(3000, temperature=temperature)
    end, others = torch.full((3000,), 0.2).log(), torch.full((3000, 2), 0.4).log()
    assert [own.ends(end, others).float().mean().item() for _ in ended] == pytest.approx(ended, abs=0.03)
