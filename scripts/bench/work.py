"""The models that are measured. Each takes a batch and returns its loss."""

import torch
import torch.nn.functional as F
from torch import nn


class TinyPolicy(nn.Module):
    """The size of stable-baselines3's default policy."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (4, 1)
        )

    def batch(self):
        return {"x": torch.randn(64, 8), "action": torch.randint(4, (64,)), "value": torch.randn(64, 1)}

    def forward(self, batch):
        return F.cross_entropy(self.actor(batch["x"]), batch["action"]) + F.mse_loss(
            self.critic(batch["x"]), batch["value"]
        )


class Adapters(nn.Module):
    """LoRA-sized tensors, in pairs of rank 8."""

    def __init__(self, tensors=600):
        super().__init__()
        self.pairs = nn.ModuleList(
            nn.Sequential(nn.Linear(768, 8, bias=False), nn.Linear(8, 768, bias=False))
            for _ in range(tensors // 2)
        )

    def batch(self):
        return {"x": torch.randn(64, 768)}

    def forward(self, batch):
        return sum(pair(batch["x"]) for pair in self.pairs).square().mean()


class Pretrained(nn.Module):
    """A transformers architecture with random weights."""

    def forward(self, batch):
        return self.model(**batch).loss


class ResNet18(Pretrained):
    def __init__(self):
        from transformers import ResNetConfig, ResNetForImageClassification

        super().__init__()
        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
        self.model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))

    def batch(self):
        return {"pixel_values": torch.randn(16, 3, 224, 224), "labels": torch.randint(1000, (16,))}


class GPT2Small(Pretrained):
    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.model = GPT2LMHeadModel(GPT2Config(use_cache=False))

    def batch(self):
        ids = torch.randint(50257, (2, 256))
        return {"input_ids": ids, "labels": ids}


class Regressor(nn.Module):
    def batch(self):
        return {"x": torch.randn(16, 16), "y": torch.randn(16, 1)}

    def forward(self, batch):
        return F.mse_loss(self.layers(batch["x"]), batch["y"])


class MLP(Regressor):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
        )


class BatchNormBlocks(Regressor):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(20))
        self.layers = nn.Sequential(*blocks, nn.Linear(16, 1))


class NarrowLlama(Pretrained):
    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 8, "num_attention_heads": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=128, use_cache=False, **sizes))

    def batch(self):
        ids = torch.randint(128, (2, 8))
        return {"input_ids": ids, "labels": ids}


class NarrowResNet(Pretrained):
    """No work on the guard's speed has looked at this one."""

    def __init__(self):
        from transformers import ResNetConfig, ResNetForImageClassification

        super().__init__()
        sizes = {"depths": [2] * 4, "hidden_sizes": [8, 8, 16, 32], "embedding_size": 8, "num_labels": 10}
        self.model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))

    def batch(self):
        return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.randint(10, (2,))}


NARROW = {"MLP": MLP, "BatchNorm": BatchNormBlocks, "Llama": NarrowLlama, "ResNet": NarrowResNet}
WORK = {"tiny MLP": TinyPolicy, "600 LoRA tensors": Adapters, "ResNet-18": ResNet18, "GPT-2 small": GPT2Small}


def build(make, device, dtype):
    torch.manual_seed(0)
    model = make().to(device, dtype)
    batch = {key: x.to(device, dtype if x.is_floating_point() else None) for key, x in model.batch().items()}
    return model, batch
