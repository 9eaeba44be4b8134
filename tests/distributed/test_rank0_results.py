"""What rank 0 computes reaches all ranks, and so does its failure."""

from unittest.mock import patch

import pytest

from cluster import joined, on_ranks
from reelrl.errors import InputError


def fail():
    raise InputError("only rank 0 saw this")


def share(rendezvous):
    with joined(rendezvous) as ranks:
        with patch.object(ranks.world, "all_gather_object", wraps=ranks.world.all_gather_object) as gather:
            result = ranks.run_on_rank0(lambda: [ranks.rank] * 1000)
        with pytest.raises(InputError, match="only rank 0 saw this"):
            ranks.run_on_rank0(fail)
        return result, [call.args for call in gather.call_args_list]


@pytest.mark.slow
def test_the_result_is_not_gathered_which_would_take_its_size_for_each_rank():
    assert on_ranks(2, share) == [([0] * 1000, [(None,)])] * 2
