import numpy as np

from gpucore_cpu.native import bytewise, inline, simd, task
from support.guard_pages import guarded_page

TABLE = tuple(range(3, 250, 16))


@inline
def _dots(out, unsigned, signed, x):
    zero, right = simd.full(0, np.int32, 32), simd.load(x, 128)
    left = simd.load(unsigned, 128)
    four = simd.load(simd.cast(x, np.int32), 1)
    results = [
        bytewise.dots(zero, [(left, right)]),
        bytewise.dots(zero, [(simd.load(signed, 128), right)]),
        bytewise.dots(zero, [(left & 31, right)] * 9, bits=5),
        bytewise.dots(zero, [(left, four)]),
        bytewise.lookup(TABLE, left & 15).view(np.int32),
    ]
    simd.store(out, simd.stack(results), 32)


@task
def products(start, stop, out, unsigned, signed, x):
    for i in range(start, stop):
        _dots(out + 160 * i, unsigned + 128 * i, signed + 128 * i, x + 128 * i)


def test_byte_products_are_exact_at_the_extremes(form):
    rng = np.random.default_rng(0)
    unsigned, x = rng.integers(0, 256, (9, 128), np.uint8), rng.integers(-127, 128, (9, 128), np.int8)
    unsigned[:4], x[:4] = [[255], [255], [128], [128]], [[127], [-127], [127], [-127]]
    out = np.empty((9, 5, 32), np.int32)
    products(9, out, unsigned, unsigned.view(np.int8), x)

    def sums(a, b):
        return (a.astype(int) * b).reshape(9, 32, 4).sum(-1)

    assert (out[:, 0] == sums(unsigned, x)).all()
    assert (out[:, 1] == sums(unsigned.view(np.int8), x)).all()
    assert (out[:, 2] == 9 * sums(unsigned & 31, x)).all()
    assert (out[:, 3] == sums(unsigned, np.tile(x[:, :4], 32))).all()
    assert (out[:, 4].view(np.uint8) == np.take(TABLE, unsigned & 15)).all()


@task
def floatwise(start, stop, halves, widened, x, narrowed, powers):
    for i in range(16 * start, 16 * stop, 16):
        simd.store(widened + i, simd.from_half(simd.load(halves + i, 16)))
        simd.store(narrowed + i, simd.to_half(simd.load(x + i, 16)))
        simd.store(powers + i, simd.exp(simd.load(widened + i, 16)))


def test_halves_and_powers_match_numpy(form):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        x = halves * np.random.default_rng(0).choice(np.float32([1, 1 + 2**-11, 1.0003, 1.7]), len(halves))
        widened, narrowed, powers = np.empty_like(x), np.empty_like(halves), np.empty_like(x)
        floatwise(len(x) // 16, halves, widened, x, narrowed, powers)
        np.testing.assert_array_equal(widened, halves)
        np.testing.assert_array_equal(narrowed, x.astype(np.float16))
        expected = np.where(widened > 88.4, np.inf, np.exp(halves.astype(np.float64)))
        clear = halves != 88.375
    np.testing.assert_allclose(powers[clear], expected[clear], rtol=3e-7, atol=2e-38)


@task
def edges(start, stop, x, out, summary, height, width):
    tile = simd.load(x, 16, 4, width, count=width, height=height)
    tile += simd.load(x, 1, 4, width, height=height) * 2.0
    simd.store(out, -tile, 16, count=width, height=height)
    summary[0], summary[1], summary[2] = simd.total(tile[1]), simd.largest(tile[3]), simd.bitmask(tile[0] > 8)


def test_tiles_broadcast_and_stay_inside_their_edges(form):
    x = np.arange(33, dtype=np.float32).reshape(3, 11)
    out, summary = np.full((4, 16), 7, np.float32), np.empty(3)
    edges(1, x, out, summary, 3, 11)
    assert (out[:3, :11] == -(x + 2 * x[:, :1])).all()
    assert (out[3] == 7).all() and (out[:, 11:] == 7).all()
    assert summary.tolist() == [x[1].sum() + 16 * 22, 32 + 44, 0b11 << 9]


@task
def increment(start, stop, x, count):
    simd.store(x, simd.load(x, 16, count=count) + 1, count=count)


def test_a_short_row_touches_nothing_beyond_its_end(form):
    page = guarded_page(np.float32)
    for count in range(-1, 18):
        increment(1, page[-max(count, 1) :], count)
    assert page[-18:].tolist() == [0, *range(1, 17), 16]
