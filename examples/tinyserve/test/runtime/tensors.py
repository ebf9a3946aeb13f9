"""A helper beside the tests. It has no marker, so it is not run."""

import random


def random_matrix(rows, columns, seed):
    generator = random.Random(seed)
    return [[generator.gauss(0, 1) for _ in range(columns)] for _ in range(rows)]
