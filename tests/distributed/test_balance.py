from reelrl.distributed.balance import assign, rebalance


def test_work_is_shared_by_its_size():
    assert assign([1, 9, 4, 5, 1], 2) == [0, 0, 1, 1, 1]
    assert rebalance([10, 10, 10, 10], [1] * 4, [0, 0, 0, 1], 2) == [1, 0, 0, 1]
    assert rebalance([10, 10], [10, 10], [0, 0], 2) == [0, 0]
