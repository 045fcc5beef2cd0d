import triton
import triton.language as tl


@triton.jit
def add_one(x):
    places = x + tl.arange(0, 128)
    tl.store(places, tl.load(places) + 1)
