"""The DALL-E transformer: text then image tokens, in one causal sequence.

position   0    1    ...  T-1  | T      T+1  ...  T+I-1
input      t0   t1   ...  pad  | start  i0   ...  i(I-2)
target     t1   t2   ...       | i0     i1   ...  i(I-1)

The text target after a caption's last token is the padding id, which marks its end. Padding has no target.
"""

import math
from collections.abc import Callable
from functools import partial

from mesh_dalle.compat import mtf, tf
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.models import attention, dimensions, layers, local, noise, output
from mesh_dalle.models.noise import Noise

TEXT_LOSS_WEIGHT = 1 / 8

Batch = dict[str, mtf.Tensor]
# (layer, queries, keys, values) -> result. Training and the sampler's cache differ only in this.
Attend = Callable[[int, mtf.Tensor, mtf.Tensor, mtf.Tensor], mtf.Tensor]


def length(positions: int) -> mtf.Dimension:
    return mtf.Dimension("length", positions)


class Transformer:
    def __init__(self, mesh: mtf.Mesh, config: DalleConfig, *, training: bool) -> None:
        self.mesh, self.config, self.training = mesh, config, training
        self.dtype = tf.bfloat16 if config.bf_16 else tf.float32
        self.weights = layers.Weights(mesh, "dalle", config.seed, tf.float32 if training else self.dtype)
        self.embed = dimensions.embed(config.n_embd)
        self.heads = dimensions.heads(config.n_heads)
        self.head_size = mtf.Dimension("head_size", config.n_embd // config.n_heads)
        self.padding_id = config.text_vocab_size - 1
        self.patterns = [
            attention.Pattern(kind, config.text_seq_len, config.image_grid, config.conv_kernel)
            for kind in config.attention_kinds
        ]

    def _weight(self, name: str, *dims: mtf.Dimension, into_residual: bool = False) -> mtf.Tensor:
        # 0.02 at width 1,024. What feeds the residual stream is smaller, so that depth does not change its scale.
        stddev = math.sqrt(0.4 / self.config.n_embd / (2 * self.config.n_layers if into_residual else 1))
        return self.weights.normal(name, dims, stddev)

    def _norm(self, name: str, x: mtf.Tensor) -> mtf.Tensor:
        return layers.rms_norm(x, self.weights.constant(name, x.shape.dims[-1:], 1.0))

    def _lookup(self, name: str, rows: mtf.Dimension, ids: mtf.Tensor) -> mtf.Tensor:
        return layers.embed(ids, self._weight(f"embedding/{name}", rows, self.embed), self.dtype)

    def embed_text(self, text: mtf.Tensor) -> mtf.Tensor:
        positions = self._weight("embedding/text_position", text.shape[1], self.embed)
        padding = self._weight("embedding/text_padding", text.shape[1], self.embed)

        def add_positions(words: tf.Tensor, text: tf.Tensor, positions: tf.Tensor, padding: tf.Tensor) -> tf.Tensor:
            is_padding = tf.equal(text, self.padding_id)[..., None]
            return tf.where_v2(is_padding, tf.cast(padding, words.dtype), words + tf.cast(positions, words.dtype))

        words = self._lookup("text", dimensions.vocabulary(self.config.text_vocab_size), text)
        return local.apply(add_positions, [words, text, positions, padding])

    def embed_image(self, previous: mtf.Tensor, cells: mtf.Tensor) -> mtf.Tensor:
        """The inputs that predict `cells` [length], from the token before each [batch, length]."""
        grid = mtf.Dimension("grid", self.config.image_grid)
        rows = self._lookup("row", grid, local.apply(lambda cell: cell // grid.size, [cells]))
        columns = self._lookup("column", grid, local.apply(lambda cell: cell % grid.size, [cells]))

        def add_positions(codes: tf.Tensor, cells: tf.Tensor, start: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
            return tf.where_v2(tf.equal(cells, 0)[:, None], tf.cast(start, codes.dtype), codes) + positions

        codes = self._lookup("image", dimensions.vocabulary(self.config.image_vocab_size), previous)
        start = self._weight("embedding/image_start", self.embed)
        return local.apply(add_positions, [codes, cells, start, rows + columns])

    def _attention(self, layer: int, x: mtf.Tensor, attend: Attend) -> mtf.Tensor:
        name, (batch, positions, _) = f"layer_{layer}/attention", x.shape.dims
        weights = [self._weight(f"{name}/{part}", self.embed, self.heads, self.head_size) for part in "qkv"]
        q, k, v = layers.to_heads(self._norm(f"{name}/norm", x), weights)
        if self.config.qk_norm:
            q, k = self._norm(f"{name}/q_norm", q), self._norm(f"{name}/k_norm", k)
        dims = [batch, positions, self.heads, self.head_size]
        mixed = local.apply(layers.swap_heads, [attend(layer, q, k, v)], dims)
        return layers.dense(mixed, self._weight(f"{name}/out", *dims[2:], self.embed, into_residual=True), 2)

    def _feed_forward(self, layer: int, x: mtf.Tensor) -> mtf.Tensor:
        name, wide = f"layer_{layer}/feed_forward", dimensions.intermediate(4 * self.config.n_embd)
        x = layers.dense(self._norm(f"{name}/norm", x), self._weight(f"{name}/up", self.embed, wide))
        return layers.dense(layers.squared_relu(x), self._weight(f"{name}/down", wide, self.embed, into_residual=True))

    def blocks(self, x: mtf.Tensor, attend: Attend, random: Noise | None = None) -> mtf.Tensor:
        def dropped(site: str, x: mtf.Tensor) -> mtf.Tensor:
            return random.dropout(site, x, self.config.residual_dropout) if random else x

        def block(layer: int, x: mtf.Tensor) -> mtf.Tensor:
            x += dropped(f"attention_{layer}", self._attention(layer, x, attend))
            return x + dropped(f"feed_forward_{layer}", self._feed_forward(layer, x))

        recompute = self.training and self.config.recompute_grad
        for layer in range(self.config.n_layers):
            x = local.recomputed(partial(block, layer), x) if recompute else block(layer, x)
        return self._norm("norm", x)

    def logits(self, kind: str, x: mtf.Tensor) -> mtf.Tensor:
        """[batch x length, vocabulary]. Each kind of position pays only for its own vocabulary."""
        tokens = self.config.text_vocab_size if kind == "text" else self.config.image_vocab_size
        weight = self._weight(f"output/{kind}", self.embed, dimensions.vocabulary(tokens))
        return output.logits(_rows(x), weight, tokens)

    def __call__(self, text: mtf.Tensor, image: mtf.Tensor, random: Noise | None = None) -> tuple[mtf.Tensor, ...]:
        """The text logits and the image logits. Dropout is on when there is noise."""
        config = self.config

        def attend(layer: int, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
            keys = random.rows(f"weights_{layer}", q.shape.dims[1:3]) if random and config.attention_dropout else None
            return attention.attend(q, k, v, self.patterns[layer], config.attention_dropout, keys)

        previous = local.apply(lambda image: tf.pad(image[:, :-1], [[0, 0], [1, 0]]), [image])
        cells = mtf.range(self.mesh, image.shape[1], tf.int32)
        x = mtf.concat([self.embed_text(text), self.embed_image(previous, cells)], "length")
        x = self.blocks(random.dropout("embedding", x, config.embed_dropout) if random else x, attend, random)
        x_text, x_image = mtf.split(x, x.shape[1], [text.shape[1].size, image.shape[1].size])
        return self.logits("text", x_text), self.logits("image", x_image)

    def prepare(self, batch: Batch) -> Batch:
        """What needs the whole batch, done before it is cut into microbatches: each token's share of the mean."""
        text, weight = batch["text"], batch["weight"]
        if self.training and self.config.caption_dropout:

            def drop_captions(text: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
                dropped = noise.uniform(keys, tf.range(1)) < self.config.caption_dropout
                return tf.where_v2(dropped, self.padding_id, text)

            text = local.apply(drop_captions, [text, Noise(batch["noise"]).rows("caption")])
        counted = mtf.cast(mtf.not_equal(text, self.padding_id), tf.float32) * weight
        text_share = counted / mtf.maximum(mtf.reduce_sum(counted), 1.0)
        image_share = mtf.broadcast(weight / mtf.reduce_sum(weight), batch["tokens"].shape) / self.config.image_grid**2
        return batch | {"text": text, "counted": counted, "text_share": text_share, "image_share": image_share}

    def loss(self, batch: Batch) -> tuple[mtf.Tensor, Batch]:
        """A prepared (micro)batch's part of the loss, and sums for the log."""
        text, image = batch["text"], batch["tokens"]
        following = local.apply(lambda t: tf.pad(t[:, 1:], [[0, 0], [0, 1]], constant_values=self.padding_id), [text])
        text_logits, image_logits = self(text, image, Noise(batch["noise"]) if self.training else None)

        def mean(logits: mtf.Tensor, targets: mtf.Tensor, share: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
            nats, log_z = (mtf.reshape(x, targets.shape) for x in output.cross_entropy(logits, _rows(targets)))
            penalised = nats + mtf.square(log_z) * self.config.z_loss if self.config.z_loss else nats
            return mtf.reduce_sum(penalised * share), nats

        text_loss, text_nats = mean(text_logits, following, batch["text_share"])
        image_loss, image_nats = mean(image_logits, image, batch["image_share"])
        return text_loss * TEXT_LOSS_WEIGHT + image_loss * (1 - TEXT_LOSS_WEIGHT), {
            "text_nats": mtf.reduce_sum(text_nats * batch["counted"]),
            "text_tokens": mtf.reduce_sum(batch["counted"]),
            "image_loss": mtf.reduce_sum(image_nats * batch["weight"]) / image.shape[1].size,
        }


def _rows(x: mtf.Tensor) -> mtf.Tensor:
    """Merges [batch, length] into one dimension that is split as the batch is."""
    return mtf.reshape(x, [dimensions.batch(x.shape[0].size * x.shape[1].size), *x.shape.dims[2:]])
