import pytest

from warmup.kinds.base import plain


@pytest.mark.parametrize(("rows", "block_rows", "block_k"), [(5, 1, 128), (192, 128, 128), (64, 32, 32)])
def test_each_value_is_multiplied_by_its_own_blocks_scale(rows, block_rows, block_k):
    import torch

    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, rows, 256, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.rand(2, -(-rows // block_rows), 256 // block_k, generator=generator)
    of_each = scales[1][torch.arange(rows)[:, None] // block_rows, torch.arange(256) // block_k]
    assert torch.equal(plain((values, scales), 1), values[1].float() * of_each)
    assert torch.equal(plain(values, 0), values[0].float())
