"""A transformer's blocks as one OpenVINO graph, for x86 CPUs. Their linear layers may be int8.

No range is calibrated on images, so a feature depends on nothing but its image and the weights.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

# Otherwise importing OpenVINO reports to its maker.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402
from openvino import opset15 as op  # noqa: E402

Node = Any

# The ranges that 256 levels span, each with a level at zero.
NORMALISED = -4 * 128 / 127, 4.0  # in standard deviations
SIGNED, AFTER_GELU = (-128 / 127, 1.0), (-37 / 218, 1.0)  # as shares of a token's largest value


class CompiledBlocks(nn.Module):
    """Runs `folded_blocks`'s float32 blocks in OpenVINO. Each calling thread gets one core."""

    def __init__(
        self, blocks: Sequence[Any], precision: str, int8: bool, taps: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self._graph = _graph(blocks, int8, taps)
        self._type = {"bfloat16": "bf16", "float32": "f32"}[precision]
        self._cores, self._lock = torch.get_num_threads(), threading.Lock()
        self._all_core_threads: set[int] = set()
        self._compiled: dict[int, Any] = {}
        self._idle: dict[int, list[Any]] = {}

    @contextmanager
    def using_all_cores(self) -> Iterator[None]:
        """Give this thread every core. PyTorch keeps to one, or its idle threads would spin."""
        self._all_core_threads.add(threading.get_ident())
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(self._cores)
            self._all_core_threads.remove(threading.get_ident())

    def forward(self, x: torch.Tensor, shared_rel_pos_bias: None = None) -> torch.Tensor:
        """(N, tokens, d) through all blocks. The graph is compiled on first use."""
        streams = 1 if threading.get_ident() in self._all_core_threads else self._cores
        with self._lock:
            if streams not in self._compiled:
                self._compiled[streams], self._idle[streams] = self._compile(streams, x), []
            idle = self._idle[streams]
            request = idle.pop() if idle else self._compiled[streams].create_infer_request()
        out = request.infer(x.float().contiguous().numpy(), share_inputs=True)[0]
        idle.append(request)
        return torch.from_numpy(out).to(x.dtype)

    def _compile(self, streams: int, like: torch.Tensor) -> Any:
        """Compile the graph for `streams` parallel requests shaped as `like`, at any batch size."""
        self._graph.reshape([-1, *like.shape[1:]])
        settings = {
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": self._cores,
            "INFERENCE_PRECISION_HINT": self._type,
            "ENABLE_CPU_PINNING": False,  # Ray's workers would all pin the first core.
        }
        return openvino.Core().compile_model(self._graph, "CPU", settings)


def rotate_channels(rows: torch.Tensor) -> torch.Tensor:
    """Rotate (…, d) rows so that each channel is spread over all, keeping their mean and variance.

    It is a circular convolution with a chirp. Layer normalisation commutes with it.
    """
    width = rows.shape[-1]
    frequencies = torch.arange(width // 2 + 1, dtype=torch.float64)
    chirp = torch.exp(2j * torch.pi * frequencies**2 / width).to(torch.complex64)
    return torch.fft.irfft(torch.fft.rfft(rows) * chirp, width)


def _graph(blocks: Sequence[Any], int8: bool, taps: Sequence[int]) -> Any:
    """Build the OpenVINO model of the blocks, for (N, tokens, d) input. It joins any `taps`.

    The first and last blocks are never int8: they would make half of its error. Between them tokens
    are rotated by `rotate_channels`, so that a few huge channels do not set the quantisation range.
    """
    width = blocks[0].proj.in_features
    x = tokens = op.parameter([-1, -1, width], np.float32)
    rotation = rotate_channels(torch.eye(width))  # OpenVINO confuses one constant read two ways.
    int8_blocks = range(1, len(blocks) - 1 if int8 else 0)
    tapped = []
    for number, block in enumerate(blocks):
        if number in int8_blocks[:1]:
            x = _matmul(x, rotation.T)
        x = _block(x, block, number in int8_blocks)
        if number in int8_blocks[-1:]:
            x = _matmul(x, rotation)
        if number in taps:
            tapped.append(_matmul(x, rotation) if number in int8_blocks[:-1] else x)
    return openvino.Model([op.concat(tapped, 2) if taps else x], [tokens])


def _block(x: Node, block: Any, int8: bool) -> Node:
    """Add one transformer block to the graph: attention, then the MLP, each with its residual."""
    width, heads, bias = block.proj.in_features, block.heads, block.position_bias
    joined = _norm_linear(x, block.norm1, block.qkv, int8)
    q, k, v = op.split(op.reshape(joined, [0, 0, 3 * heads, width // heads], True), 2, 3).outputs()
    if block.class_token_only:
        x, q = (op.slice(each, [0], [1], [1], [1]) for each in (x, q))
        bias = None if bias is None else bias[:, :, :1]
    q, v = (op.transpose(each, [0, 2, 1, 3]) for each in (q, v))
    scores = op.matmul(q, op.transpose(k, [0, 2, 3, 1]), False, False)
    if bias is not None:
        scores = op.add(scores, _constant(bias))
    mixed = op.transpose(op.matmul(op.softmax(scores, 3), v, False, False), [0, 2, 1, 3])
    x = op.add(x, _output_linear(op.reshape(mixed, [0, 0, width], True), block.proj, SIGNED, int8))
    hidden = op.gelu(_norm_linear(x, block.norm2, block.fc1, int8), "erf")
    return op.add(x, _output_linear(hidden, block.fc2, AFTER_GELU, int8))


def _norm_linear(x: Node, norm: nn.LayerNorm, linear: nn.Linear, int8: bool) -> Node:
    """LayerNorm, then a linear layer. With `int8`, `x` has been rotated by `rotate_channels`.

    The norm's scale and shift are folded into the layer, whose inputs then have variance 1.
    """
    weight, bias = linear.weight * norm.weight, linear.bias + linear.weight @ norm.bias
    x = op.mvn(x, [2], True, norm.eps, "inside_sqrt")
    product = _int8_matmul(x, rotate_channels(weight), NORMALISED) if int8 else _matmul(x, weight)
    return _add_bias(product, bias)


def _output_linear(x: Node, linear: nn.Linear, span: tuple[float, float], int8: bool) -> Node:
    """The linear layer whose output is added to the residual stream.

    With `int8`, each token is scaled into the range `span` for the product, and the output is
    rotated by `rotate_channels`.
    """
    if not int8:
        return _add_bias(_matmul(x, linear.weight), linear.bias)
    # GELU is never below -0.17, which a divisor of at least 1 keeps within its span.
    sizes, least = (x, 1.0) if span is AFTER_GELU else (op.absolute(x), 1e-6)
    largest = op.maximum(op.reduce_max(sizes, [2], True), _constant(least))
    x = op.multiply(x, op.divide(_constant(1.0), largest))
    product = _int8_matmul(x, rotate_channels(linear.weight.T).T, span)
    return _add_bias(op.multiply(product, largest), rotate_channels(linear.bias))


def _matmul(x: Node, weight: torch.Tensor) -> Node:
    """x·Wᵀ, unquantised."""
    return op.matmul(x, _constant(weight), False, True)


def _int8_matmul(x: Node, weight: torch.Tensor, span: tuple[float, float]) -> Node:
    """x·Wᵀ in the form that OpenVINO runs in int8: x quantised over `span`, and W row by row."""
    steps = weight.abs().amax(1, keepdim=True).clamp_min(1e-20) / 127
    levels = op.constant((weight / steps).round_().to(torch.int8).contiguous().numpy())
    inputs = op.fake_quantize(x, *map(_constant, span * 2), 256)
    return op.matmul(inputs, op.multiply(op.convert(levels, "f32"), _constant(steps)), False, True)


def _add_bias(x: Node, bias: torch.Tensor) -> Node:
    return op.add(x, _constant(bias[None, None]))


def _constant(values: torch.Tensor | float) -> Node:
    return op.constant(np.asarray(values, np.float32, order="C"))
