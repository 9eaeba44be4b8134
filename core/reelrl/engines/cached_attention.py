"""Attend to keys and values where they lie in the KV cache, for a chunk of a prefill or for one new token in each row.

In decoding, all rows that hold an extent read it in one product, and each row's partial results are then merged by
their log-sum-exps, as in Hydragen (arXiv 2402.05099) and Flash-Decoding.

Shapes: B rows, K key heads of Q queries each, D channels, and P reads, each of one extent by one row.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from reelrl.engines.kv_cache import Extent, KVCache, last_tokens
from reelrl.models import attention
from reelrl.models.policy import Policy

# FlashAttention gives a whole extent to one multiprocessor, so longer ones are cut, and so are larger groups of rows.
SPLIT_KEYS, SPLIT_ROWS = 1024, 32
MOST_EXTENTS = 1 << 15  # in one call of FlashAttention, whose grid has a limit
CALL_KEYS = 1024  # one more call of a kernel takes about as long as it takes a row to read this many keys


def can_use_flash(policy: Policy) -> bool:
    """Return whether torch's FlashAttention takes this model on this device. Meta tensors stand for a recent GPU."""
    config, device = policy.model.config.get_text_config(), policy.device
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if device.type == "cpu" or policy.dtype == torch.float32 or hasattr(config, "v_head_dim"):
        return False
    is_recent = device.type == "meta" or torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and head_size % 8 == 0 and head_size <= 256


def sliding_windows(policy: Policy) -> list[int | None]:
    """Return each layer's sliding window, or None where it sees all tokens."""
    config = policy.model.config.get_text_config()
    return [config.sliding_window if kind == attention.SLIDING else None for kind in attention.layer_types(config)]


class PrefillAttention:
    """PrefillAttention stores a chunk's keys and values, and lets its tokens see each other and all before them."""

    def __init__(self, policy: Policy, cache: KVCache, slots: Tensor) -> None:
        """Take the slots of the whole sequence up to the chunk's end."""
        self._cache, self._slots = cache, slots
        self._windows, self._use_flash = sliding_windows(policy), can_use_flash(policy)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Map queries, keys and values [1, heads, T, D] to [1, T, heads, D]."""
        length, window = query.shape[2], self._windows[layer]
        stored = self._cache.write(layer, self._slots[-length:], key[0].transpose(0, 1), value[0].transpose(0, 1))
        if past := len(self._slots) - length:
            key, value = (states.index_select(0, self._slots).transpose(0, 1)[None] for states in stored)
        if window is None and self._use_flash:  # unlike SDPA, it aligns the causal mask with the last key
            flash = torch.ops.aten._scaled_dot_product_flash_attention
            output = flash(query, key, value, is_causal=True, scale=scale)[0]
        elif window is None and not past and query.is_cpu:
            output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        else:
            outputs, end = [], past
            for block in query.split(max(1, attention.MASK_ELEMENTS // len(self._slots)), dim=2):
                start, end = end, end + block.shape[2]
                hidden = query.new_full((end - start, end), -torch.inf)
                mask = hidden.tril(start - window) + hidden.triu(start + 1) if window else hidden.triu_(start + 1)
                outputs.append(attention.masked_attention(block, key[:, :, :end], value[:, :, :end], mask, scale))
            output = torch.cat(outputs, dim=2)
        return output.transpose(1, 2).contiguous()


class _Reads:
    """_Reads lists which rows read which extent, and merges the results of each row."""

    def __init__(self, rows: Tensor, by_row: Tensor, padding: Tensor) -> None:
        """Take each read's row [P], each row's reads [B, M], and -inf where those are padding [B, M]."""
        self.rows, self._by_row, self._padding = rows, by_row.view(-1), padding[..., None, None]

    def queries(self, query: Tensor, key_heads: int) -> Tensor:
        """Map the rows' queries [B, K * Q, 1, D] to those of the reads [P, Q, K, D]."""
        rows, heads, _, size = query.shape
        return query.view(rows, key_heads, heads // key_heads, size).transpose(1, 2).index_select(0, self.rows)

    def merge(self, outputs: Tensor, logsumexps: Tensor) -> Tensor:
        """Map the reads' outputs [P, Q, K, D] and log-sum-exps [P, Q, K] to the rows' outputs [B, 1, K * Q, D]."""
        shape = *self._padding.shape[:2], *outputs.shape[1:]
        outputs = outputs.index_select(0, self._by_row).view(shape)
        weights = logsumexps.index_select(0, self._by_row).view(shape[:-1]).add_(self._padding).softmax(1)
        merged = (weights.unsqueeze(-1) * outputs).sum(1).to(outputs.dtype)
        return merged.transpose(1, 2).reshape(shape[0], 1, -1, shape[-1])


def _readers(contexts: Sequence[list[Extent]]) -> list[tuple[Extent, list[int]]]:
    """Return each extent with the rows that read it."""
    readers = defaultdict(list)
    for row, extents in enumerate(contexts):
        for extent in extents:
            readers[extent].append(row)
    return sorted(readers.items())


def _list_reads(reads: list[int | None], rows: int, width: int) -> list[Tensor]:
    """Return the arguments of `_Reads` on the CPU, from each read's row. A read that only pads has none."""
    by_row = [list[int]() for _ in range(rows)]
    for read, row in enumerate(reads):
        if row is not None:
            by_row[row].append(read)
    padded = [own + own[:1] * (width - len(own)) for own in by_row]
    padding = [[0.0] * len(own) + [-torch.inf] * (width - len(own)) for own in by_row]
    return [torch.tensor([row or 0 for row in reads]), torch.tensor(padded), torch.tensor(padding)]


class _Product:
    """A _Product is one call of a kernel, on extents whose starts are evenly spaced.

    They are padded to one length and one number of readers, and a mask hides the keys beyond each read's own length.
    """

    def __init__(self, start: int, reads: list[tuple[int, int]]) -> None:
        """Take the first start, with the row and the length of each read from there."""
        self._start, self._spacing, self._reads = start, 0, [reads]
        self.readers, self.length, self._work = len(reads), max(n for _, n in reads), sum(n for _, n in reads)

    def take(self, start: int, reads: list[tuple[int, int]], slots: int) -> bool:
        """Add the reads from a later start if that takes less time than another call, and return whether it did."""
        spacing, other = self._spacing or start - self._start, _Product(start, reads)
        place, remainder = divmod(start - self._start, spacing)
        readers, length = max(self.readers, other.readers), max(self.length, other.length)
        added = (place + 1) * readers * length - len(self._reads) * self.readers * self.length
        if remainder or start + length > slots or added > other._work + CALL_KEYS:
            return False
        self._reads += [*[[]] * (place - len(self._reads)), reads]
        self._spacing, self.readers, self.length = spacing, readers, length
        return True

    @property
    def reads(self) -> list[tuple[int | None, int]]:
        """Return the row and the length of each read, with the padding."""
        padding: list[tuple[int | None, int]] = [(None, self.length)]
        return [read for own in self._reads for read in (*own, *padding * (self.readers - len(own)))]

    def mask(self, policy: Policy, group: int) -> Tensor | None:
        """Return the additive mask [starts, 1, readers * Q, length], or None if all reads have one length."""
        if all(length == self.length for _, length in self.reads):
            return None
        lengths = policy.to_device(torch.tensor([length for _, length in self.reads for _ in range(group)]))
        is_hidden = torch.arange(self.length, device=policy.device) >= lengths.view(len(self._reads), 1, -1, 1)
        return torch.zeros_like(is_hidden, dtype=policy.dtype).masked_fill_(is_hidden, -torch.inf)

    def view(self, states: Tensor) -> Tensor:
        """Return the extents of a buffer [slots, K, D] as [starts, K, length, D]."""
        _, heads, size = states.shape
        slot = heads * size
        shape, strides = (len(self._reads), heads, self.length, size), (self._spacing * slot, size, slot, 1)
        return states.as_strided(shape, strides, self._start * slot)


def _products(contexts: Sequence[list[Extent]], slots: int) -> Iterator[_Product]:
    """Cover these extents of each row, in a buffer of this many slots, with few calls."""
    by_start, product = defaultdict(list), None
    for row, extents in enumerate(contexts):
        for start, length in extents:
            by_start[start].append((row, length))
    for start, reads in sorted(by_start.items()):
        if not (product and product.take(start, reads, slots)):
            yield (product := _Product(start, reads))


class StepAttention:
    """StepAttention serves one decoding step on any device, in shapes that follow the rows' lengths."""

    def __init__(self, policy: Policy, cache: KVCache, contexts: Sequence[list[Extent]], windows: Sequence[int | None]):
        """Take each row's extents, whose last slot is that of its new token."""
        self._policy, self._cache, self._contexts, self._windows = policy, cache, contexts, windows
        self._slots = policy.to_device(torch.tensor([extents[-1].end - 1 for extents in contexts]))
        self._plans: dict[int | None, Callable[..., Tensor]] = {}  # by window

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Map the new tokens' queries, keys and values [B, heads, 1, D] to [B, 1, heads, D]."""
        keys, values = self._cache.write(layer, self._slots, key.squeeze(2), value.squeeze(2))
        if (window := self._windows[layer]) not in self._plans:
            self._plans[window] = self._plan(window, query.shape[1] // key.shape[1])
        return self._plans[window](query, keys, values, scale)

    def _plan(self, window: int | None, group: int) -> Callable[..., Tensor]:
        visible = [last_tokens(extents, window) for extents in self._contexts] if window else self._contexts
        prompts, rest = [extents[:1] for extents in visible], [extents[1:] for extents in visible]
        products, count = [*_products(prompts, self._cache.size), *_products(rest, self._cache.size)], len(visible)
        rows = [row for product in products for row, _ in product.reads]
        masked = [(product, product.mask(self._policy, group)) for product in products]
        if [product.readers for product in products] == [count, 1] and rows == [*range(count)] * 2:
            return partial(_attend_one_group, masked)
        reads = _Reads(*self._policy.to_device(_list_reads(rows, count, max(map(len, visible)))))
        return partial(_attend_reads, masked, reads, [len(product.reads) for product in products])


Masked = list[tuple[_Product, Tensor | None]]


def _attend_reads(
    products: Masked, reads: _Reads, sizes: list[int], query: Tensor, keys: Tensor, values: Tensor, scale: float | None
) -> Tensor:
    """Run each product on its `sizes` of the reads, and merge the results of each row."""
    queries, outputs, logsumexps = reads.queries(query, keys.shape[1]), [], []
    _, group, key_heads, size = queries.shape
    for (product, mask), own in zip(products, queries.split_with_sizes(sizes), strict=True):
        own = own.view(-1, product.readers * group, key_heads, size).transpose(1, 2)
        output, logsumexp = _attend(own, product.view(keys), product.view(values), mask, scale)
        outputs.append(output.transpose(1, 2).reshape(-1, group, key_heads, output.shape[-1]))
        logsumexps.append(logsumexp.transpose(1, 2).reshape(-1, group, key_heads))
    return reads.merge(torch.cat(outputs), torch.cat(logsumexps))


def _attend_one_group(products: Masked, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """Attend with fewer operations where all rows read one prompt, and then one extent of their own."""
    ((prompt, prompt_mask), (replies, mask)), (rows, heads, _, size), key_heads = products, query.shape, keys.shape[1]
    query = query.view(rows, key_heads, -1, size)
    near, near_sum = _attend(query, replies.view(keys), replies.view(values), mask, scale)
    query = query.transpose(0, 1).reshape(1, key_heads, -1, size)
    far, far_sum = _attend(query, prompt.view(keys), prompt.view(values), prompt_mask, scale)
    far_share = (far_sum.view(key_heads, rows, -1).transpose(0, 1) - near_sum).sigmoid_().unsqueeze_(-1)
    far = far.view(key_heads, rows, -1, far.shape[-1]).transpose(0, 1)
    if near.dtype != far_share.dtype:
        return near.float().lerp_(far.float(), far_share).to(near.dtype).reshape(rows, 1, heads, -1)
    return near.lerp_(far, far_share).reshape(rows, 1, heads, -1)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return what SDPA does, and the log-sum-exp of each query's scores."""
    if query.is_cpu and key.shape == value.shape:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5) + (0 if mask is None else mask)
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


class FixedShapeAttention:
    """FixedShapeAttention serves decoding steps with one call of FlashAttention in each layer.

    It keeps all lengths in tensors that it updates in place, so a CUDA graph can replay it for any rows of its shape.
    """

    def __init__(self, cache: KVCache, rows: int, width: int, device: torch.device) -> None:
        """Prepare for this many rows, each of at most `width` extents after `split`."""
        self._cache, self._shape, extents = cache, (rows, width), min(rows * width, MOST_EXTENTS)
        self._slots = torch.zeros(rows, dtype=torch.long, device=device)
        self._indices = [self._slots.new_zeros(rows * width), self._slots.new_zeros(rows, width)]
        self._indices.append(torch.zeros(rows, width, device=device))
        self._reads = _Reads(*self._indices)
        # For each extent: its first read, its first slot, its length, and 1 if it grows with each step.
        self._extents = torch.zeros(4, extents + 1, dtype=torch.int32, device=device)

    @staticmethod
    def split(extents: list[Extent]) -> list[Extent]:
        """Cut a row's long extents, except the last, which grows."""
        starts = ((start, whole.end) for whole in extents[:-1] for start in range(whole.start, whole.end, SPLIT_KEYS))
        return [*(Extent(start, min(SPLIT_KEYS, end - start)) for start, end in starts), extents[-1]]

    def load(self, contexts: list[list[Extent]]) -> None:
        """Take each row's extents, whose last slot is that of its new token. Spare rows use the cache's spare block."""
        contexts = contexts + [[Extent(self._cache.size, 1)]] * (self._shape[0] - len(contexts))
        readers, growing = _readers(contexts), {extents[-1] for extents in contexts}
        rows, by_row, padding = _list_reads([row for _, own in readers for row in own], *self._shape)
        table, first = [], 0
        for extent, own in readers:
            table += [(read, *extent, extent in growing) for read in range(first, first + len(own), SPLIT_ROWS)]
            first += len(own)
        table += [(first, 0, 0, False)] * (self._extents.shape[1] - len(table))
        slots = torch.tensor([extents[-1].end - 1 for extents in contexts])
        rows = torch.cat([rows, rows.new_zeros(by_row.numel() - len(rows))])
        loaded = slots, torch.tensor(table, dtype=torch.int32).T.contiguous(), rows, by_row, padding
        for tensor, values in zip((self._slots, self._extents, *self._indices), loaded, strict=True):
            tensor.copy_(values, non_blocking=True)

    def advance(self) -> None:
        """Move each row on to its next slot."""
        self._slots += 1
        self._extents[2] += self._extents[3]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Map the new tokens' queries, keys and values [B, heads, 1, D] to [B, 1, heads, D]."""
        keys, values = self._cache.write(layer, self._slots, key.squeeze(2), value.squeeze(2))
        (first_reads, starts, lengths, _), group = self._extents, query.shape[1] // key.shape[1]
        # With `seqused_k`, the kernel takes only each extent's start from the cumulative lengths of the keys.
        outputs, logsumexps, *_ = torch.ops.aten._flash_attention_forward(
            self._reads.queries(query, key.shape[1]).flatten(0, 1),
            keys,
            values,
            cum_seq_q=first_reads * group,
            cum_seq_k=starts,
            max_q=min(len(query), SPLIT_ROWS) * group,
            max_k=len(keys),
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=scale,
            seqused_k=lengths[:-1],
        )
        return self._reads.merge(outputs.unflatten(0, (-1, group)), logsumexps.T.unflatten(0, (-1, group)))
