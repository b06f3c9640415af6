"""The transformer's layers. The same blocks are trained, read a prompt, draw and are sized: only `attend` differs."""

import math
from collections.abc import Callable
from functools import partial

from mesh_dalle.config.extent import Extent
from mesh_dalle.config.networks import side_networks
from mesh_dalle.config.networks.layers import ONE_EXAMPLE, Description, Dimension, Layers, Role, Shaped, Tensor
from mesh_dalle.config.schema import AttentionKind, DalleConfig
from mesh_dalle.config.vocabularies import digit_terms, levels_of_parts, padded_vocabulary

_FROM_ENCODER = 0.002  # the projection's first deviation, which gives its results the size of an embedding
_OWN_SHARE = 0.3  # of a factored code's own weights, which so move more slowly than those that all codes share

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # mixes the values, given a layer's number and its q, k and v
Dropout = Callable[[str, Tensor], Tensor]


class TransformerLayers:
    def __init__(self, net: Layers, config: DalleConfig) -> None:
        self.net, self.config = net, config
        self.embed = Dimension("embed_dim", config.n_embd)
        self.heads = Dimension("heads", config.n_heads)
        self.head_size = Dimension("head_size", config.n_embd // config.n_heads)
        self.wide = Dimension("intermediate_expanded", 4 * config.n_embd)

    def blocks(self, x: Tensor, attend: Attend, dropout: Dropout = lambda site, x: x) -> Tensor:
        each = [partial(self.block, layer, attend, dropout) for layer in range(self.config.n_layers)]
        return self.net.norm("norm", self.net.blocks(each, x))

    def block(self, layer: int, attend: Attend, dropout: Dropout, x: Tensor) -> Tensor:
        x += dropout(f"attention_{layer}", self.attention(layer, attend, x))
        return x + dropout(f"feed_forward_{layer}", self.feed_forward(f"layer_{layer}/feed_forward", self.wide, x))

    def attention(self, layer: int, attend: Attend, x: Tensor) -> Tensor:
        net, name = self.net, f"layer_{layer}/attention"
        weights = [self.weight(f"{name}/{part}", self.embed, self.heads, self.head_size, row_dims=1) for part in "qkv"]
        q, k, v = net.to_heads(net.norm(f"{name}/norm", x), weights)
        if self.config.qk_norm:
            q, k = net.norm(f"{name}/q_norm", q), net.norm(f"{name}/k_norm", k)
        out = self.weight(f"{name}/out", self.heads, self.head_size, self.embed, row_dims=2, into_residual=True)
        return net.dense(net.merge_heads(attend(layer, q, k, v)), out, input_dims=2)

    def feed_forward(self, name: str, wide: Dimension, x: Tensor) -> Tensor:
        net = self.net
        x = net.dense(net.norm(f"{name}/norm", x), self.weight(f"{name}/up", self.embed, wide, row_dims=1))
        return net.dense(
            net.activation(x), self.weight(f"{name}/down", wide, self.embed, row_dims=1, into_residual=True)
        )

    def text_embeddings(self, text: Tensor, encoded: Tensor | None) -> list[Tensor]:
        """Of the words, of padding and of the positions. An encoder's features already tell the order of the words."""
        length = text.shape[1]
        positions = [] if encoded else [self.weight("embedding/text_position", length, self.embed)]
        padding = self.weight("embedding/text_padding", length, self.embed)
        if encoded:
            projection = self.net.weight("embedding/from_encoder", [encoded.shape[-1], self.embed], _FROM_ENCODER)
            return [self.net.dense(self.net.norm("embedding/encoder_norm", encoded), projection), padding]
        return [self._lookup("text", vocabulary(self.config.text_vocab_size), text), padding, *positions]

    def image_embeddings(self, tokens: Tensor, cells: Tensor) -> list[Tensor]:
        """Of the tokens, of the image's start and of the cells' places."""
        places, (low, *high) = self.places(cells), self.config.token_parts
        if high:
            codes = self._part("embedding/image", 0, tokens % low)
            codes += self._part("embedding/image_high", 1, tokens // low)
        else:
            codes = self._lookup("image", vocabulary(low), tokens)
        return [codes, self.weight("embedding/image_start", self.embed), places]

    def places(self, cells: Tensor) -> Tensor:
        rows, columns = (Dimension("grid", side) for side in self.config.grid)
        return self._lookup("row", rows, cells // columns.size) + self._lookup("column", columns, cells % columns.size)

    def text_logits(self, x: Tensor) -> Tensor:
        """[batch x length, vocabulary]. Each kind of position pays only for its own vocabulary."""
        return self._logits("output/text", x, self.config.text_vocab_size)

    def image_logits(self, x: Tensor) -> Tensor:
        """Of a token or, if it is factored, of its first part."""
        if self.config.factor_tokens:
            return self._part_logits("output/image", 0, x)
        return self._logits("output/image", x, self.config.image_vocab_size)

    def high_logits(self, x: Tensor, low: Tensor) -> Tensor:
        """Of a factored token's second part, given its first."""
        x += self._part("high/low", 0, low, deviation=0.5)
        x += self.feed_forward("high/feed_forward", Dimension(self.wide.name, self.wide.size // 2), x)
        return self._part_logits("output/image_high", 1, self.net.norm("high/norm", x))

    def _logits(self, name: str, x: Tensor, tokens: int) -> Tensor:
        return self.net.logits(x, self.weight(name, self.embed, vocabulary(tokens)), tokens)

    def _digits(self, part: int) -> tuple[list[int], Dimension]:
        levels = levels_of_parts(self.config.image_vocab_size)[part]
        return levels, Dimension("terms", len(digit_terms(levels)))

    def _part(self, name: str, part: int, ids: Tensor, deviation: float = 0.06) -> Tensor:
        net, (levels, terms) = self.net, self._digits(part)
        own = net.embed(ids, net.weight(name, [vocabulary(math.prod(levels)), self.embed], deviation)) * _OWN_SHARE
        return net.embed_digits(own, ids, net.weight(f"{name}_digits", [terms, self.embed], deviation / 2), levels)

    def _part_logits(self, name: str, part: int, x: Tensor) -> Tensor:
        net, (levels, terms) = self.net, self._digits(part)
        coefficients = net.dense(x, net.weight(f"{name}_digits", [self.embed, terms], 0.02))
        return net.digit_logits(self._logits(name, x * _OWN_SHARE, math.prod(levels)), coefficients, levels)

    def _lookup(self, name: str, rows: Dimension, ids: Tensor) -> Tensor:
        return self.net.embed(ids, self.weight(f"embedding/{name}", rows, self.embed))

    def weight(self, name: str, *dims: Dimension, row_dims: int = 0, into_residual: bool = False) -> Tensor:
        # 0.02 at width 1,024. What feeds the residual stream is smaller, so that depth does not change its scale.
        deviation = math.sqrt(0.4 / self.config.n_embd / (2 * self.config.n_layers if into_residual else 1))
        return self.net.weight(name, dims, deviation, row_dims=row_dims)


def vocabulary(tokens: int) -> Dimension:
    return Dimension("vocab_dim", padded_vocabulary(tokens))


def _attended_pairs(kind: AttentionKind, text: int, grid: Extent, conv_kernel: int) -> int:
    """Query-key pairs in one head of one layer."""
    cells, half = grid.area, conv_kernel // 2
    window = half * conv_kernel + half + 1
    image_keys = {"dense": cells / 2, "row": grid.width + 1, "column": grid.height / 2, "conv": window}
    return int(text * text / 2 + cells * (text + min(image_keys[kind], cells / 2)))


def describe(config: DalleConfig, longest_caption: int | None) -> Description:
    net, encoder, kinds = Layers(Role.DALLE), Layers(Role.TEXT_ENCODER, passes=1, kept=0), config.attention_kinds
    model, cells = TransformerLayers(net, config), config.grid.area

    def sequence(length: int, *dims: Dimension) -> Shaped:
        return Shaped([ONE_EXAMPLE, Dimension("length", length), *dims])

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pairs = _attended_pairs(kinds[layer], config.text_seq_len, config.grid, config.conv_kernel)
        net.product([model.heads, Dimension("pairs", pairs)], model.head_size.size)
        return net.product(q.shape, pairs / config.sequence_length)

    text = sequence(config.text_seq_len)
    if config.text_encoder_shape:
        model.text_embeddings(text, side_networks.t5(encoder, config.text_encoder_shape, text))
    elif not config.text_encoder:  # an encoder whose files have not been read yet counts as nothing
        model.text_embeddings(text, None)
    model.image_embeddings(sequence(cells), sequence(cells))
    model.blocks(sequence(config.sequence_length, model.embed), attend)
    logits = [model.image_logits(sequence(cells, model.embed)).shape]
    if config.token_parts[1:]:
        logits.append(model.high_logits(sequence(cells, model.embed), sequence(cells)).shape)
    if not config.text_encoder:
        predicted = config.predicted_text_positions(longest_caption)
        logits.append(model.text_logits(sequence(predicted, model.embed)).shape)

    vocabularies = {"text_vocab_size": config.text_vocab_size, "image_vocab_size": config.token_parts[0]}
    vocabularies |= dict(zip(["the high part of image_vocab_size"], config.token_parts[1:], strict=False))
    return Description(
        networks=[net, encoder],
        logits=logits,
        logit_bytes=2 if config.bf_16 else 4,
        logit_copies=2,
        inputs={"text": ([config.text_seq_len], "int32"), "tokens": ([cells], "int32")},
        size_keys="n_embd or n_layers",
        splits={
            "heads": {"n_heads": config.n_heads},
            "intermediate_expanded": {
                f"{n} x n_embd": n * config.n_embd for n in ([4, 2] if config.factor_tokens else [4])
            },
            "vocab_dim": {f"{key}, once padded,": padded_vocabulary(size) for key, size in vocabularies.items()},
            "embed_dim": {"n_embd": config.n_embd},
        },
        heads=config.n_heads,
    )
