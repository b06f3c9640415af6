"""Both models in plain float64 NumPy, written from their descriptions, with no tiling, mesh or custom gradient."""

import itertools

import numpy as np

from mesh_dalle.config.vocabularies import levels_of_parts


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def rms_norm(x, gain):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def relu(x):
    return np.maximum(x, 0)


def attention_mask(kind, text, grid, kernel):
    cells, half, grid = grid.area, kernel // 2, grid.width
    back = {
        "dense": range(cells),
        "row": range(grid + 1),
        "column": range(0, cells, grid),
        "conv": [up * grid + left for up in range(half + 1) for left in range(-half, half + 1)],
    }[kind]
    mask = np.tri(text + cells, dtype=bool)
    mask[text:, text:] &= np.isin(np.subtract.outer(range(cells), range(cells)), back)
    return mask


def attention(q, k, v, mask):
    """On [batch, heads, positions, size]."""
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    return np.exp(log_softmax(np.where(mask, scores, -np.inf))) @ v


def rotated(x, text, width, cells):
    places = [
        [(0, 0, 1 + word, 0) for word in range(text)] + [(1 + cell // width, 1 + cell % width, 0, 0) for cell in own]
        for own in cells
    ]
    pairs = np.arange(x.shape[-1] // 2)
    angles = np.array(places)[:, None, :, pairs % 4] * np.pi / 2 / 64 ** (pairs // 4 / (len(pairs) / 4))
    turned = (x[..., ::2] + 1j * x[..., 1::2]) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], -1).reshape(x.shape)


def feed_forward(w, name, x):
    return x + relu(rms_norm(x, w[f"{name}/norm"]) @ w[f"{name}/up"]) ** 2 @ w[f"{name}/down"]


def with_digits(w, config):
    """Each table of a factored model, with the quadratic in its codes' digits added to it."""
    low, high = levels_of_parts(config.image_vocab_size)
    tables = {"embedding/image": low, "high/low": low, "output/image": low}
    for name, levels in (tables | {"embedding/image_high": high, "output/image_high": high}).items():
        digits = np.array([*itertools.product(*map(range, levels[::-1]))])[:, ::-1].T
        z = [(digit - (n - 1) / 2) / np.sqrt((n * n - 1) / 12) for digit, n in zip(digits, levels, strict=True)]
        terms = np.array(z + [z[i] * z[j] - (i == j) for i in range(len(z)) for j in range(i, len(z))])
        own, shared, codes = w[name], w[f"{name}_digits"], terms.shape[1]
        w[name] = 0.3 * own[:, :codes] + shared @ terms if "output" in name else 0.3 * own[:codes] + terms.T @ shared


def transformer_logits(config, weights, text, image, order=None):
    """The text's, and the image's. For factored tokens, those of the low part and then of the high one.

    `order` is the cell of each token of `image`.
    """
    w = {name.removeprefix("dalle/"): value for name, value in weights.items()}
    if config.factor_tokens:
        with_digits(w, config)
    grid, cells = config.grid, np.arange(config.grid.area)[None] if order is None else order
    words = w["embedding/text"][text] + w["embedding/text_position"]
    words = np.where((text == config.text_vocab_size - 1)[..., None], w["embedding/text_padding"], words)
    previous, (low, *high) = np.roll(image, 1, 1), config.token_parts
    codes = w["embedding/image"][previous % low] + (w["embedding/image_high"][previous // low] if high else 0)
    codes[:, 0] = w["embedding/image_start"]
    places = w["embedding/row"][cells // grid.width] + w["embedding/column"][cells % grid.width]
    codes[:, 1:] += places[:, :-1] * np.resize([-1, 1], config.n_embd) * (np.diff(cells) != 1)[..., None]
    x = np.concatenate([words, codes + places], 1)
    for layer, kind in enumerate(config.attention_kinds):
        a, f = f"layer_{layer}/attention", f"layer_{layer}/feed_forward"
        q, k, v = (np.einsum("bpe,ehd->bhpd", rms_norm(x, w[f"{a}/norm"]), w[f"{a}/{part}"]) for part in "qkv")
        if config.qk_norm:
            q, k = rms_norm(q, w[f"{a}/q_norm"]), rms_norm(k, w[f"{a}/k_norm"])
        if config.positions == "rotary":
            q, k = (rotated(each, config.text_seq_len, grid.width, cells) for each in (q, k))
        mixed = attention(q, k, v, attention_mask(kind, config.text_seq_len, grid, config.conv_kernel))
        x = x + np.einsum("bhpd,hde->bpe", mixed, w[f"{a}/out"])
        x = feed_forward(w, f, x)
    x_text, x_image = np.split(rms_norm(x, w["norm"]), [config.text_seq_len], 1)
    logits = [x_text @ w["output/text"][:, : config.text_vocab_size], x_image @ w["output/image"][:, :low]]
    if high:
        x = feed_forward(w, "high/feed_forward", x_image + w["high/low"][image % low])
        logits.append(rms_norm(x, w["high/norm"]) @ w["output/image_high"][:, : high[0]])
    return logits


def transformer_loss(config, weights, text, image, order=None):
    def nats(logits, targets):
        log_z = np.log(np.exp(logits).sum(-1))
        return log_z - np.take_along_axis(logits, targets[..., None], -1)[..., 0] + config.z_loss * log_z**2

    padding = config.text_vocab_size - 1
    text_logits, *image_logits = transformer_logits(config, weights, text, image, order)
    image_nats = sum(map(nats, image_logits, reversed(divmod(image, config.token_parts[0]))))
    following = np.concatenate([text[:, 1:], np.full([len(text), 1], padding)], 1)
    return nats(text_logits, following)[text != padding].mean() / 8 + image_nats.mean() * 7 / 8


def shown(image):
    """What each value counts for."""
    return np.where(np.arange(4) < 3, image[..., 3:] / 255, 1) if image.shape[-1] == 4 else 1


class Vae:
    def __init__(self, config, weights):
        self.config, self.w = config, {name.removeprefix("vae/"): value for name, value in weights.items()}

    def conv(self, name, x, stride=1):
        kernel, (_, height, width, _) = self.w[f"{name}/kernel"], x.shape
        extra = len(kernel) - stride
        x = np.pad(x, [(0, 0), *[(extra // 2, extra - extra // 2)] * 2, (0, 0)])
        taps = itertools.product(range(len(kernel)), repeat=2)
        return (
            sum(x[:, i : i + height : stride, j : j + width : stride] @ kernel[i, j] for i, j in taps)
            + self.w[f"{name}/bias"]
        )

    def conv_up(self, name, x, stride):
        kernel, height, width = self.w[f"{name}/kernel"], x.shape[1] * stride, x.shape[2] * stride
        y = np.zeros([len(x), height + stride, width + stride, kernel.shape[2]])
        for i, j in itertools.product(range(len(kernel)), repeat=2):
            y[:, i : i + height : stride, j : j + width : stride] += x @ kernel[i, j].T
        return y[:, stride // 2 :, stride // 2 :][:, :height, :width] + self.w[f"{name}/bias"]

    def blocks(self, name, x, layers):
        for block in range(1, layers):
            x = self.block(f"{name}/block_{block}", x)
        return x

    def block(self, name, x):
        bottleneck, branch = self.config.block_type == "bottleneck", x
        for index in range(4 if bottleneck else 2):
            branch = self.conv(f"{name}/conv_{index}", relu(branch))
        count = sum(layers - 1 for layers, _, _ in self.config.convblocks)
        return (self.conv(f"{name}/skip", x) if f"{name}/skip/bias" in self.w else x) + branch / (
            count**2 if bottleneck else 1
        )

    def logits(self, image):
        (n, height, width, _), s = image.shape, self.config.stack_factor
        x = ((image / 127.5 - 1) * shown(image)).reshape(n, height // s, s, width // s, s, -1)
        x = x.swapaxes(2, 3).reshape(n, height // s, width // s, -1)
        if self.config.block_type == "bottleneck":
            x = self.conv("encoder/stem", x)
            for group, (layers, _, stride) in enumerate(self.config.convblocks):
                windows = x.reshape(n, x.shape[1] // stride, stride, x.shape[2] // stride, stride, -1)
                x = self.blocks(f"encoder/group_{group}", windows.max((2, 4)), layers)
            return self.conv("encoder/logits", relu(x))
        for group, (layers, _, stride) in enumerate(self.config.convblocks):
            x = self.conv(f"encoder/group_{group}/down", relu(x) if group else x, stride)
            x = self.blocks(f"encoder/group_{group}", x, layers)
        return self.conv(
            "encoder/logits", (4 if self.config.quantizer == "gumbel" else 1) * rms_norm(x, self.w["encoder/norm"])
        )

    def unrounded_digits(self, image, levels):
        return np.tanh(self.logits(image)) * (np.divide(levels, 2) - 0.01) + np.subtract(levels, 1) / 2

    def from_digits(self, digits, levels):
        return (self.decoder(self.conv("decoder/from_digits", 4 * (digits + 0.5) / levels - 2)) + 1) / 2

    def outputs(self, codes):
        return self.decoder(codes @ self.w["decoder/codebook"])

    def decoder(self, x):
        bottleneck = self.config.block_type == "bottleneck"
        x = x if bottleneck else self.block("decoder/entry", x)
        for group, (layers, _, stride) in reversed(list(enumerate(self.config.convblocks))):
            x, up = self.blocks(f"decoder/group_{group}", x, layers), f"decoder/group_{group}/up"
            if bottleneck:
                x = x.repeat(stride, 1).repeat(stride, 2)
            else:
                x = self.conv(up, relu(x)) if stride == 1 else self.conv_up(up, relu(x), stride)
        x = self.conv("decoder/pixels", relu(x)) if bottleneck else x
        (n, height, width, _), s = x.shape, self.config.stack_factor
        return x.reshape(n, height, width, s, s, -1).swapaxes(2, 3).reshape(n, height * s, width * s, -1)

    def pixels(self, tokens):
        y = self.outputs(np.eye(self.config.num_tokens)[tokens])[..., : self.config.n_channels]
        laplace = self.config.reconstruction_loss == "logit_laplace"
        x = (1 / (1 + np.exp(-y)) - 0.1) / 0.8 if laplace else (y + 1) / 2
        if x.shape[-1] == 4:
            x[x[..., 3] > 15 / 16, 3], x[x[..., 3] < 1 / 16] = 1, 0
        return 255 * x.clip(0, 1)

    def loss(self, image, gumbel, temperature):
        config, logits = self.config, self.logits(image)
        y = self.outputs(np.exp(log_softmax((logits + gumbel) / temperature)))
        if config.reconstruction_loss == "mse":
            error = ((y + 1) / 2 - image / 255) ** 2
        elif config.reconstruction_loss == "l1":
            made = ((y + 1) / 2).clip(np.where(image == 0, 0, -np.inf), np.where(image == 255, 1, np.inf))
            error = np.hypot(made - image / 255, 0.01) - 0.01
        else:
            (mean, log_b), x = np.split(y, 2, -1), 0.8 * image / 255 + 0.1
            error = abs(np.log(x / (1 - x)) - mean) / np.exp(log_b) + np.log(2 * np.exp(log_b) * x * (1 - x))
        p = np.exp(log_softmax(logits))
        usage = p.mean((0, 1, 2))
        kl = (p * np.log(p * config.num_tokens)).sum((1, 2, 3)).mean() / image[0].size
        return (
            (error * shown(image)).mean()
            + config.kl_weight * kl
            + config.usage_weight * (usage * np.log(usage * len(usage))).sum()
        )


def assert_gradients_match_differences(loss, weights, gradients):
    """Along a random direction for each weight."""
    rng = np.random.default_rng(2)
    for name, weight in weights.items():
        direction = rng.normal(size=weight.shape)
        up, down = (loss(weights | {name: weight + step * direction}) for step in (1e-7, -1e-7))
        scale = np.linalg.norm(gradients[name])
        assert scale > 0, name
        assert abs((up - down) / 2e-7 - (gradients[name] * direction).sum()) < 1e-3 * scale, name
