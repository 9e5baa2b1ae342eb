import pytest

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("num_tokens", [1, 16, 17, 70])
@pytest.mark.parametrize("strongest_decay", [0.01, 5.0])
def test_chunks_equal_the_recurrence(num_tokens, strongest_decay):
    import torch

    from k3_cpu.model.delta_rule import delta_chunks, delta_step

    torch.manual_seed(0)
    q, k, v = torch.nn.functional.normalize(torch.randn(3, num_tokens, 2, 32), dim=-1)
    log_decay = -strongest_decay * torch.rand(num_tokens, 2, 32) ** 0.1
    inputs = q, k, v, log_decay, torch.rand(num_tokens, 2)
    chunked = torch.randn(2, 32, 32)
    stepped = chunked[None].clone()
    expected = [delta_step(stepped, *(x[None, t] for x in inputs)) for t in range(num_tokens)]
    torch.testing.assert_close(delta_chunks(chunked, *inputs), torch.cat(expected))
    torch.testing.assert_close(chunked, stepped[0])
