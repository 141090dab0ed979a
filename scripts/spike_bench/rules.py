"""Other projects' rules, written from their published defaults. An alarm is taken as a skip.

Each is called with a step's loss and gradient norm, and returns a factor for the gradients, or None to skip.
"""

import math
import statistics
from collections import deque


class Clipping:
    def __call__(self, loss, norm):
        return min(1.0, 1 / (norm + 1e-6))


class SixSigma:
    """OLMo-core's SkipStepOptimizer."""

    def __init__(self):
        self.losses, self.norms = deque(maxlen=128), deque(maxlen=128)

    def __call__(self, loss, norm):
        pairs = (self.losses, loss), (self.norms, norm)
        is_alarm = len(self.losses) >= 64 and any(self.is_outlier(*pair) for pair in pairs)
        for window, value in pairs:
            window.append(value)
        return None if is_alarm else 1.0

    @staticmethod
    def is_outlier(window, value):
        mean = statistics.fmean(window)
        return value > mean + 6 * math.dist(window, [mean] * len(window)) / math.sqrt(len(window) - 1)


class ZClip:
    """With its default ceiling of 1 on the norm."""

    def __init__(self):
        self.first, self.mean, self.variance = [], 0.0, 0.0

    def __call__(self, loss, norm):
        allowed = norm
        if len(self.first) < 25:
            self.first.append(norm)
            self.mean, self.variance = statistics.fmean(self.first), statistics.pvariance(self.first)
        else:
            deviation = self.variance**0.5
            if (z := (norm - self.mean) / (deviation + 1e-6)) > 2.5:
                allowed = self.mean + 2.5**2 * deviation / z
            self.mean += 0.03 * (allowed - self.mean)
            self.variance += 0.03 * ((allowed - self.mean) ** 2 - self.variance)
        return min(1.0, min(allowed, 1.0) / (norm + 1e-6))


class Megatron:
    """Megatron-LM's check for a spiky loss."""

    def __init__(self):
        self.first = []

    def __call__(self, loss, norm):
        if len(self.first) < 100:
            self.first.append(abs(loss))
            return 1.0
        return None if abs(loss) >= 10 * max(self.first) else 1.0


class Fabric:
    """Lightning Fabric's SpikeDetection."""

    def __init__(self):
        self.window = deque(maxlen=10)

    def __call__(self, loss, norm):
        if self.window and loss > self.window[-1]:
            mean = statistics.fmean(self.window)
            if abs(loss - mean) >= abs(2 * mean):
                return None
        self.window.append(loss)
        return 1.0
