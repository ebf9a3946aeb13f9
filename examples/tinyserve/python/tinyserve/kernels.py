import math


def softmax(scores):
    peak = max(scores)
    weights = [math.exp(score - peak) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]


def dot(left, right):
    return sum(a * b for a, b in zip(left, right, strict=True))


def matvec(matrix, vector):
    return [dot(row, vector) for row in matrix]


def rms_norm(vector, epsilon=1e-9):
    scale = math.sqrt(dot(vector, vector) / len(vector) + epsilon)
    return [value / scale for value in vector]


def attention(query, keys, values):
    weights = softmax([dot(query, key) / math.sqrt(len(query)) for key in keys])
    return matvec(zip(*values, strict=True), weights)


def streaming_attention(query, keys, values):
    """The same in one pass, rescaling as the running maximum grows."""
    peak, total, output = -math.inf, 0.0, [0.0] * len(values[0])
    for key, value in zip(keys, values, strict=True):
        score = dot(query, key) / math.sqrt(len(query))
        shrink, peak = math.exp(peak - max(peak, score)), max(peak, score)
        weight = math.exp(score - peak)
        total = total * shrink + weight
        output = [old * shrink + weight * new for old, new in zip(output, value, strict=True)]
    return [value / total for value in output]


def quantize(vector):
    scale = max(map(abs, vector)) / 127 or 1.0
    return [round(value / scale) for value in vector], scale
