from tinyserve.kernels import matvec, softmax


def top_p(logits, mass):
    """The fewest tokens whose probabilities reach `mass`."""
    kept, covered = [], 0.0
    for probability, token in sorted(zip(softmax(logits), range(len(logits)), strict=True))[::-1]:
        if covered < mass:
            kept.append(token)
            covered += probability
    return kept


def all_reduce(shards):
    return [sum(column) for column in zip(*shards, strict=True)]


def sharded_matvec(matrix, vector, ranks):
    """Each rank holds every `ranks`-th column."""
    shards = [([row[rank::ranks] for row in matrix], vector[rank::ranks]) for rank in range(ranks)]
    return all_reduce([matvec(*shard) for shard in shards])


def batches(lengths, budget):
    """Requests in order, packed so that no batch exceeds `budget` tokens."""
    packed = [[]]
    for length in lengths:
        if packed[-1] and sum(packed[-1]) + length > budget:
            packed.append([])
        packed[-1].append(length)
    return packed
