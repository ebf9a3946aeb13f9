"""Stands in for a project's code. The sleeps stand in for time on a device."""

import math
import time


def softmax(row):
    time.sleep(0.5)
    weights = [math.exp(value - max(row)) for value in row]
    return [weight / sum(weights) for weight in weights]


def dot(left, right):
    time.sleep(0.5)
    return sum(a * b for a, b in zip(left, right, strict=True))


def top_k(row, k):
    time.sleep(0.5)
    return sorted(row, reverse=True)[:k]
