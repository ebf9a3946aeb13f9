from kernels import top_k


def test_largest_come_first():
    assert top_k([1, 3, 2], 2) == [3, 2]


def test_k_may_exceed_the_row():
    assert top_k([1], 5) == [1]
