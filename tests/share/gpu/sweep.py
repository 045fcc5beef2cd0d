"""Seeded calls of the hooked libraries, long enough to be cut: python -m ... FAMILY SEED

Several calls in a row have one shape and differ in their other settings, so that a plan which is
reused where it doesn't fit shows. It prints what each call gave, eagerly and captured, as JSON.
"""

import ctypes
import json
import random
import sys
import weakref
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache

import torch
import torch.nn.functional as F

SHAPES, CALLS_OF_A_SHAPE, EAGER_RUNS = 14, 8, 6
ELEMENTS = 1 << 27  # Of the largest operand, padding included.
TYPES = {torch.float: 0, torch.double: 1, torch.half: 2, torch.int8: 3, torch.int32: 10}
TYPES |= {torch.bfloat16: 14, torch.float8_e4m3fn: 28}
# The types of the inputs, the output and the scalars, and the compute type.
ARITHMETIC = [
    *[(torch.bfloat16, torch.bfloat16, torch.float, 68)] * 3,
    (torch.bfloat16, torch.float, torch.float, 68),
    (torch.half, torch.half, torch.float, 68),
    (torch.half, torch.half, torch.half, 64),
    (torch.float, torch.float, torch.float, 68),
    (torch.float, torch.float, torch.float, 77),
    (torch.double, torch.double, torch.double, 70),
    (torch.int8, torch.int32, torch.int32, 72),
    (torch.float8_e4m3fn, torch.bfloat16, torch.float, 68),
]
BIAS, GELU_AUX, RELU_AUX, GELU_GRADIENT, BIAS_GRADIENTS = 4, 160, 130, 192, (256, 512)
EPILOGUES = [1, 1, 2, 32, BIAS, BIAS, BIAS, BIAS | 2, BIAS | 32, GELU_AUX, RELU_AUX, GELU_GRADIENT]

driver = ctypes.CDLL("libcuda.so.1")


@cache
def library(name):
    return ctypes.CDLL(f"lib{name}.so.{torch.version.cuda.split('.')[0]}")


@cache
def pool_of_noise(dtype):
    torch.manual_seed(0)
    values = torch.randn(ELEMENTS + (8 << 16), device="cuda")
    return (values if dtype.is_floating_point else values * 20).to(dtype)


def noise(dtype, role):
    return pool_of_noise(dtype)[role << 16 :]


@cache
def workspace():
    return torch.empty(32 << 20, dtype=torch.uint8, device="cuda")


def address(tensor):
    return c_void_p(tensor.data_ptr())


def stream():
    return c_void_p(torch.cuda.current_stream().cuda_stream)


def checksum(tensors):
    words = [
        tensor.flatten().view(torch.uint8)[: tensor.nbytes // 8 * 8].view(torch.int64)
        for tensor in tensors
    ]
    return [(one * torch.arange(1, 2 * len(one), 2, device="cuda")).sum().item() for one in words]


def draw_shape(draw):
    m, n, k, batch = draw.choice(
        [
            (4096, 8192, 6144, 1),
            (16384, 2048, 4096, 1),
            (65536, 512, 1024, 1),
            (768, 50264, 2048, 1),
            (2048, 2048, 32768, 1),
            (1024, 1024, 2048, 48),
            (2048, 3072, 2048, 12),
        ]
    )
    odd = draw.choice([0, 0, 0, 16, 24, 3])
    return m - odd, n - draw.choice([0, odd]), k - draw.choice([0, 0, odd]), batch


class Matrix:
    """Part of a pool of noise, with padding around it."""

    def __init__(self, draw, dtype, role, rows, columns, batch, by_rows=False, may_broadcast=False):
        self.type, self.rows, self.columns, self.by_rows = TYPES[dtype], rows, columns, by_rows
        lines, length = (rows, columns) if by_rows else (columns, rows)
        self.leading = length + draw.choice([0, 0, 0, 64, 16])
        size = -(-self.leading * lines // 64) * 64
        self.stride = 0 if may_broadcast and draw.random() < 0.15 else size
        start = draw.choice([0, 0, 0, 0, 16, 64])
        self.pool = noise(dtype, role)[: start + size * batch + 256]
        assert len(self.pool) < ELEMENTS
        self.batch, self.start = batch, start

    def as_output(self):
        self.original, self.pool = self.pool, self.pool.clone()
        return self

    def address(self):
        return address(self.pool[self.start :])

    def pointers(self):
        step = self.stride * self.pool.itemsize
        first = self.address().value
        self.array = torch.tensor([first + item * step for item in range(self.batch)]).cuda()
        return address(self.array)


def scalars(draw, dtype, on_device, count=1):
    values = [draw.choice([1, 1, 2]), draw.choice([0, 0, 1, 3])]
    return [
        torch.full((count,), value, dtype=dtype, device="cuda" if on_device else "cpu")
        for value in values
    ]


def lt_call(draw, shape, arithmetic, transposes):
    lt, (m, n, k, batch), (inputs, output, scale, compute) = library("cublasLt"), shape, arithmetic
    by_rows = draw.random() < 0.1
    a = Matrix(draw, inputs, 0, *((k, m) if transposes[0] else (m, k)), batch, by_rows, True)
    b = Matrix(draw, inputs, 1, *((n, k) if transposes[1] else (k, n)), batch, by_rows, True)
    d = Matrix(draw, output, 2, m, n, batch, by_rows).as_output()
    c = d if draw.random() < 0.6 else Matrix(draw, output, 3, m, n, batch, by_rows)
    side = Matrix(draw, torch.float, 4, max(m, n) + 256, 2, batch).as_output()
    auxiliary = Matrix(draw, output, 5, m + 256, n, batch).as_output()

    operation, pointer_mode = c_void_p(), draw.choice([0, 0, 0, 0, 1, 1, 4])
    lt.cublasLtMatmulDescCreate(byref(operation), compute, TYPES[scale])
    epilogue = draw.choice([*EPILOGUES, draw.choice(BIAS_GRADIENTS)]) if scale == torch.float else 1
    settings = {
        2: c_int(pointer_mode),
        3: c_int(transposes[0]),
        4: c_int(transposes[1]),
        7: c_int(epilogue),
    }
    if epilogue & BIAS or epilogue in BIAS_GRADIENTS:
        bias = noise(output, 6)[draw.choice([0, 0, 16]) :] if epilogue & BIAS else side.pool
        settings |= {8: address(bias), 10: c_int64(draw.choice([0, max(m, n)]) if batch > 1 else 0)}
    if epilogue in (GELU_AUX, RELU_AUX, GELU_GRADIENT):
        leading = -(-m // 128) * 128
        settings |= {11: address(auxiliary.pool), 12: c_int64(leading), 13: c_int64(leading * n)}
    rare = [
        (6, c_int(0)),
        (15, c_int(100)),
        (17, address(noise(torch.float, 7))),
        (25, ctypes.c_int8(1)),
    ]
    settings |= [setting for setting in rare if draw.random() < 0.06]
    for attribute, value in settings.items():
        lt.cublasLtMatmulDescSetAttribute(
            operation, attribute, byref(value), c_size_t(ctypes.sizeof(value))
        )

    def layout(matrix):
        made, sizes = c_void_p(), map(c_uint64, (matrix.rows, matrix.columns, matrix.leading))
        lt.cublasLtMatrixLayoutCreate(byref(made), matrix.type, *sizes)
        for attribute, value in (
            (1, c_int(matrix.by_rows)),
            (5, c_int(batch)),
            (6, c_int64(matrix.stride)),
        ):
            lt.cublasLtMatrixLayoutSetAttribute(
                made, attribute, byref(value), c_size_t(ctypes.sizeof(value))
            )
        return made

    handle, layouts = (
        c_void_p(torch.cuda.current_blas_handle()),
        [layout(one) for one in (a, b, c, d)],
    )
    room, algorithm = c_size_t(draw.choice([0, len(workspace()), len(workspace())])), None
    if draw.random() < 0.4:
        preference, results, count = c_void_p(), (c_uint64 * 12 * 4)(), c_int()
        lt.cublasLtMatmulPreferenceCreate(byref(preference))
        lt.cublasLtMatmulPreferenceSetAttribute(preference, 1, byref(room), c_size_t(8))
        for alignment in range(5, 9):
            lt.cublasLtMatmulPreferenceSetAttribute(
                preference, alignment, byref(c_int(16)), c_size_t(4)
            )
        lt.cublasLtMatmulAlgoGetHeuristic(
            handle, operation, *layouts, preference, 4, results, byref(count)
        )
        algorithm = results[min(draw.randrange(4), count.value - 1)] if count.value else None
    alpha = scalars(draw, scale, pointer_mode > 0, m)[0]
    beta = scalars(draw, scale, pointer_mode == 1)[1]
    pairs = [(one.address(), of_one) for one, of_one in zip((a, b, c, d), layouts, strict=True)]

    def call():
        inputs, outputs = (
            (address(alpha), *pairs[0], *pairs[1]),
            (address(beta), *pairs[2], *pairs[3]),
        )
        return lt.cublasLtMatmul(
            handle, operation, *inputs, *outputs, algorithm, address(workspace()), room, stream()
        )

    described = {
        attribute: value.value
        for attribute, value in settings.items()
        if not isinstance(value, c_void_p)
    }
    return (
        f"{described} {sorted(settings)} rows={by_rows} pinned={bool(algorithm)}",
        call,
        [d, side, auxiliary],
    )


def gemm_call(draw, shape, arithmetic, transposes):
    blas, (m, n, k, batch), (inputs, output, scale, compute) = library("cublas"), shape, arithmetic
    a = Matrix(draw, inputs, 0, *((k, m) if transposes[0] else (m, k)), batch, may_broadcast=True)
    b = Matrix(draw, inputs, 1, *((n, k) if transposes[1] else (k, n)), batch, may_broadcast=True)
    c = Matrix(draw, output, 2, m, n, batch).as_output()
    form = draw.choice(["StridedBatched", "StridedBatched", "Batched"]) if batch > 1 else ""
    letter = {64: "H", 70: "D"}.get(compute, "S" if inputs == torch.float else "")
    if letter and draw.random() < 0.6 and (form != "Batched" or letter == "S"):
        name, has_types, method = (
            f"cublas{letter}gemm{form or ('' if letter == 'H' else '_v2')}",
            False,
            [],
        )
    elif not form and compute == 68 and draw.random() < 0.3:
        name, has_types, method = "cublasSgemmEx", True, []
    else:
        name, has_types, method = f"cublasGemm{form}Ex", True, [compute, draw.choice([-1, 99])]

    def operand(matrix):
        stride = [c_int64(matrix.stride)] if form == "StridedBatched" else []
        data = matrix.pointers() if form == "Batched" else matrix.address()
        return [data, *[matrix.type] * has_types, matrix.leading, *stride]

    handle, on_device = c_void_p(), draw.random() < 0.3
    state = {
        "MathMode": draw.choice([0, 0, 3, 16]),
        "PointerMode_v2": int(on_device),
        "SmCountTarget": draw.choice([0, 0, 0, 100]),
    }
    blas.cublasCreate_v2(byref(handle))
    blas.cublasSetStream_v2(handle, stream())
    for setting, value in state.items():
        getattr(blas, f"cublasSet{setting}")(handle, value)
    if has_workspace := draw.random() < 0.6:
        blas.cublasSetWorkspace_v2(handle, address(workspace()), c_size_t(len(workspace())))
    alpha, beta = scalars(draw, scale, on_device)
    operands = [operand(one) for one in (a, b, c)]

    def call(keep=(a, b)):
        arguments = [address(alpha), *operands[0], *operands[1], address(beta), *operands[2]]
        return getattr(blas, name)(
            handle, *transposes, m, n, k, *arguments, *[batch] * bool(form), *method
        )

    weakref.finalize(call, blas.cublasDestroy_v2, handle).atexit = False
    return f"{name} {state} workspace={has_workspace} {alpha.item()} {beta.item()}", call, [c]


def matmuls(draw, make_call):
    for _ in range(SHAPES):
        shape, arithmetic = draw_shape(draw), draw.choice(ARITHMETIC)
        transposes = (
            (1, 0) if arithmetic[0].itemsize == 1 else (draw.randrange(2), draw.randrange(2))
        )
        for _ in range(CALLS_OF_A_SHAPE):
            settings, call, outputs = make_call(draw, shape, arithmetic, transposes)

            def run(call=call, outputs=outputs):
                for output in outputs:
                    output.pool.copy_(output.original)
                return call(), [output.pool for output in outputs]

            yield f"{shape} {arithmetic} {transposes} {settings}", run


def convolutions(draw):
    torch.backends.cudnn.deterministic = True
    for _ in range(SHAPES):
        side = draw.choice([(16384,), (96, 96), (57, 131), (112, 112), (16, 24, 24)])
        images, channels, filters = (
            draw.randint(24, 40),
            draw.choice([3, 64, 256]),
            draw.choice([128, 200, 256]),
        )
        for _ in range(CALLS_OF_A_SHAPE // 2):
            dtype = draw.choice([torch.bfloat16, torch.half, torch.float])
            groups = draw.choice([1, 1, 1, 8]) if channels > 3 else 1
            window, is_backward = [draw.choice([3, 3, 5])] * len(side), draw.random() < 0.4
            options = {
                "stride": draw.choice([1, 1, 2]) if not is_backward else 1,
                "padding": draw.randrange(3),
                "dilation": draw.choice([1, 1, 2]),
                "groups": groups,
            }
            weights = (
                (channels, filters // groups) if is_backward else (filters, channels // groups)
            )
            is_channels_last, allows_tf32 = draw.random() < 0.6, draw.random() < 0.8

            def tensor(role, *sizes, dtype=dtype, is_channels_last=is_channels_last):
                values = noise(dtype, role)[: torch.Size(sizes).numel()]
                return (
                    values.view(sizes[0], *sizes[2:], sizes[1]).movedim(-1, 1)
                    if is_channels_last
                    else values.view(sizes)
                )

            x, w = (
                tensor(
                    0,
                    min(images, ELEMENTS // channels // torch.Size(side).numel()),
                    channels,
                    *side,
                ),
                tensor(1, *weights, *window),
            )
            function = getattr(F, f"conv{'_transpose' * is_backward}{len(side)}d")

            def run(function=function, x=x, w=w, options=options, allows_tf32=allows_tf32):
                torch.backends.cudnn.allow_tf32 = allows_tf32
                return 0, [function(x, w, **options)]

            yield f"{function.__name__} {dtype} {x.shape} {x.stride()} {w.shape} {options}", run


def capture(run):
    graph, count = torch.cuda.CUDAGraph(keep_graph=True), c_size_t()
    graph.capture_begin()
    _, outputs = run()
    graph.capture_end()
    driver.cuGraphGetNodes(c_void_p(graph.raw_cuda_graph()), None, byref(count))
    return graph, count.value, outputs


def observe(run):
    status, outputs = run()
    if status:
        return {"status": status}
    eager = {str(checksum(outputs))}
    first, nodes, outputs = capture(run)
    first.replay()
    captured = checksum(outputs)
    # These teach the scheduler the true duration, and it cuts anew.
    eager |= {str(checksum(run()[1])) for _ in range(EAGER_RUNS)}
    second, later_nodes, _ = capture(run)
    handles = map(c_void_p, (first.raw_cuda_graph_exec(), second.raw_cuda_graph()))
    update = driver.cuGraphExecUpdate_v2(*handles, (c_void_p * 3)())
    return {
        "eager": sorted(eager),
        "captured": captured,
        "update": update,
        "nodes": [nodes, later_nodes],
    }


def main(family, seed):
    draw = random.Random(f"{family} {seed}")
    makers = {"lt": lt_call, "gemm": gemm_call}
    results = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, run in matmuls(draw, makers[family]) if family in makers else convolutions(draw):
            results.append([name, observe(run)])
            torch.cuda.empty_cache()
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
