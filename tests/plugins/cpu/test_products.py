"""Products of a few rows, split among threads."""

import pytest
import torch
import torch.nn.functional as F

from graftwork_cpu import products


@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 3)])
@pytest.mark.parametrize("outputs", [256, 257])
def test_they_equal_the_plain_product(shape, outputs, monkeypatch):
    monkeypatch.setattr(products, "is_mkl_on_amd", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    input, weight, bias = torch.randn(*shape, 300), torch.randn(outputs, 300), torch.randn(outputs)
    with torch.no_grad():
        assert products._suits_splitting(weight)
        found = products.product(input, weight, bias)
    torch.testing.assert_close(found, F.linear(input, weight, bias), atol=1e-4, rtol=1e-4)
    assert found.is_contiguous()
