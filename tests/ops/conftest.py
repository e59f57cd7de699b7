import pytest
import torch

from tests.ops.cards import CARDS


@pytest.fixture(params=CARDS)
def tiles_of_each_card(request):
    """This GPU runs the tiles that were chosen for another."""
    from longreach.ops.gpu.cards import Card, card, pretending

    own, other = card(torch.device("cuda")), Card(*CARDS[request.param])
    if other.capability > own.capability or other.shared_memory > own.shared_memory:
        pytest.skip(f"this GPU cannot run the tiles of {request.param}")
    with pretending(other):
        yield
