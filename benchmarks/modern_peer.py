"""A transformer from x-transformers, with Muon. Times one workload: python -m benchmarks.modern_peer NAME [ARG]..."""

import ctypes
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.nn import functional
from x_transformers import Decoder

from benchmarks import workloads
from benchmarks.timing import Metrics, best_seconds, serve

TEXT_LOSS_WEIGHT = 1 / 8
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process() -> None:
    """As PyTorch's advice for CPUs goes: keep freed memory for the next step, and take tiny numbers for 0."""
    for setting in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(*setting)
    torch.set_flush_denormal(True)


class Transformer(nn.Module):
    """Text, and then image tokens. As in mesh-dalle, each kind of position pays only for its own vocabulary."""

    def __init__(self, words: int, codes: int, length: int, dim: int, heads: int, **layers: object) -> None:
        super().__init__()
        self.words, self.codes, self.places = (nn.Embedding(count, dim) for count in (words, codes + 1, length))
        modern = {"rotary_pos_emb": True, "attn_flash": True, "use_rmsnorm": True, "ff_no_bias": True, "verbose": False}
        self.blocks = Decoder(dim=dim, heads=heads, attn_dim_head=dim // heads, **modern | layers)
        self.to_words, self.to_codes = (nn.Linear(dim, count, bias=False) for count in (words, codes))
        self.start = codes
        for table in (self.words, self.codes, self.places):
            nn.init.normal_(table.weight, std=(0.4 / dim) ** 0.5)

    def _embedded(self, text: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        x = torch.cat([self.words(text), self.codes(functional.pad(tokens, (1, 0), value=self.start))], 1)
        return x + self.places.weight[: x.shape[1]]

    def forward(self, text: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        x, words = self.blocks(self._embedded(text, tokens[:, :-1])), text.shape[1]
        of_text = functional.cross_entropy(self.to_words(x[:, : words - 1]).flatten(0, 1), text[:, 1:].flatten())
        of_image = functional.cross_entropy(self.to_codes(x[:, words:]).flatten(0, 1), tokens.flatten())
        return of_text * TEXT_LOSS_WEIGHT + of_image * (1 - TEXT_LOSS_WEIGHT)

    @torch.inference_mode()
    def draw(self, text: torch.Tensor, guidance: float, temperature: float = 1.0, top_k: int = 0) -> torch.Tensor:
        """With the cache, and with both of guidance's passes in one batch. A blank caption is all zeros."""
        text, tokens, cache = torch.cat([text, text * 0]), [], None
        x = self._embedded(text, text[:, :0])
        for place in range(text.shape[1], len(self.places.weight)):
            if tokens:
                x = self.codes(tokens[-1].repeat(2, 1)) + self.places.weight[place]
            x, cache = self.blocks(x, cache=cache, input_not_include_cache=True, return_hiddens=True)
            told, untold = self.to_codes(x[:, -1]).chunk(2)
            logits = (untold + guidance * (told - untold)) / temperature
            if top_k:
                logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
            tokens.append(torch.multinomial(logits.softmax(1), 1))
        return torch.cat(tokens, 1)


def stepper(model: nn.Module, hidden: Iterable[nn.Parameter], decay: float = 0.0) -> Callable[..., None]:
    """Muon for the hidden layers' matrices, and Adam for the rest. It is called with a loss and a rate."""
    matrices = [weight for weight in hidden if weight.ndim == 2 and min(weight.shape) > 8]
    rest = [weight for weight in model.parameters() if all(weight is not matrix for matrix in matrices)]
    optimizers = [torch.optim.AdamW(rest, betas=(0.9, 0.96), weight_decay=0, fused=True)]
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, weight_decay=decay, adjust_lr_fn="match_rms_adamw"))

    def step(loss: torch.Tensor, rate: float = 5e-4) -> None:
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()

    return step


def _sized(shape: dict[str, int]) -> tuple[Transformer, torch.Tensor]:
    sizes = workloads.TEXT_VOCABULARY, shape["codes"], shape["text"] + shape["grid"] ** 2
    model = Transformer(*sizes, workloads.WIDTH, workloads.HEADS, depth=shape["layers"])
    return model, torch.randint(1, workloads.TEXT_VOCABULARY, (shape["batch"], shape["text"]))


def training_step(name: str) -> Metrics:
    """With `torch.compile` or without, whichever is faster."""
    shape = workloads.TRAINING[name]
    (model, text), tokens = _sized(shape), torch.randint(shape["codes"], (shape["batch"], shape["grid"] ** 2))
    step = stepper(model, model.blocks.parameters())
    times = [best_seconds(lambda loss=loss: step(loss(text, tokens)), 5) for loss in (model, torch.compile(model))]
    return {"seconds": min(times), "eager_seconds": times[0]}


def sampling() -> Metrics:
    model, text = _sized(workloads.SAMPLING)
    return {"seconds": best_seconds(lambda: model.eval().draw(text, workloads.GUIDANCE, top_k=workloads.TOP_K), 2)}


if __name__ == "__main__":
    tune_process()
    serve(training_step, sampling)
