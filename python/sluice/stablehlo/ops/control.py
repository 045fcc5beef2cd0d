"""A queue has no calls, loops or branches: they are inlined, unrolled, and all computed."""

from collections.abc import Sequence
from dataclasses import replace

from sluice.stablehlo.call import CONVERTERS, Call, converts
from sluice.stablehlo.values import Value, apply

MOST_TURNS = 10_000


def as_chlo(call: Call, kind: str) -> Sequence[Value]:
    results = CONVERTERS[kind](replace(call, kind=kind))
    return [results] if isinstance(results, Value) else results


@converts("func.call")
def function_call(call: Call) -> list[Value]:
    return call.run(call.attribute("callee").value, call.operands)


@converts("composite")
def composite(call: Call) -> Sequence[Value]:
    name = call.attribute("name").value
    if name.startswith("chlo.") and name in CONVERTERS:
        return as_chlo(call, name)
    return call.run(call.attribute("decomposition").value, call.operands)


@converts("custom_call")
def custom_call(call: Call) -> Sequence[Value]:
    target = call.attribute("call_target_name").value
    if target == "Sharding":
        return call.operands
    kind = target.replace("mhlo.", "chlo.").replace("topk", "top_k")  # As older releases export.
    if not kind.startswith("chlo.") or kind not in CONVERTERS:
        call.refuse(f"it calls '{target}', which is outside StableHLO")
    return as_chlo(call, kind)


@converts("optimization_barrier", "reduce_precision", "sdy.sharding_constraint")
def pass_through(call: Call) -> list[Value]:
    return call.operands


@converts("while")
def unroll(call: Call) -> list[Value]:
    state, (condition, body) = call.operands, call.op.regions
    for _ in range(MOST_TURNS + 1):
        goes_on = call.run(condition, state)[0].node.number
        if goes_on is None:
            call.refuse("how often it runs depends on the data, and a queue has no loops")
        if not goes_on:
            return state
        state = call.run(body, state)
    call.refuse(f"it runs over {MOST_TURNS:,} times")


@converts("case", "if")
def choose(call: Call) -> list[Value]:
    index = call[0] if call.kind == "case" else apply("Not", call[0]).cast("int32")
    *branches, last = call.op.regions
    results = call.run(last, [])
    for number, branch in enumerate(branches):
        taken = apply("Equal", index, number)
        results = [
            apply("Where", taken, *pair) for pair in zip(call.run(branch, []), results, strict=True)
        ]
    return results
