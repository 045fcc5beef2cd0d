"""`sluice.explain`: what the compiler does with a program."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

from sluice._native import InputError
from sluice.backend.options import Options
from sluice.backend.program import ProgramWriter
from sluice.backend.region import Region
from sluice.backend.tracing import trace_to_aten
from sluice.executable import explain_graph, pass_names

_TEXTS = ("graph_before", "graph_after", "ir_pre_fusion", "ir_post_fusion", "source")


@dataclass(repr=False)
class Report:
    """If the program has graph breaks, each field covers all its graphs, in order."""

    kernels: list[Any] = field(default_factory=list)  # Each has name, source, nodes, flops, bytes.
    library_calls: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    not_fused: list[str] = field(default_factory=list)  # Why two neighbours stayed apart.
    node_counts: Counter[str] = field(default_factory=Counter)  # By stage.
    fx_graph: str = ""
    graph_before: str = ""
    graph_after: str = ""
    ir_pre_fusion: str = ""
    ir_post_fusion: str = ""
    source: str = ""

    def __repr__(self) -> str:
        counts = len(self.kernels), len(self.library_calls), len(self.fallbacks)
        return "<Report: {} kernels, {} library calls, {} fallbacks>".format(*counts)

    def __str__(self) -> str:
        sections = {
            "Nodes": [f"{stage}: {count}" for stage, count in self.node_counts.items()],
            "Kernels": [f"{kernel.name}: {' '.join(kernel.nodes)}" for kernel in self.kernels],
            "Library calls": _tally(self.library_calls),
            "Fallbacks": _tally(self.fallbacks),
            "Not fused": self.not_fused,
            "Graph before rewrites": self.graph_before.splitlines(),
            "Graph after rewrites": self.graph_after.splitlines(),
            "IR before fusion": self.ir_pre_fusion.splitlines(),
            "IR after fusion": self.ir_post_fusion.splitlines(),
            "Source": self.source.splitlines(),
        }
        return "\n\n".join(
            "\n  ".join([title, *(lines or ["none"])]) for title, lines in sections.items()
        )


def explain(
    program: Any, *inputs: Any, disable: Sequence[str] = (), **keyword_inputs: Any
) -> Report:
    """Reports on the forward pass of a function, a module, an FX graph or an exported program.

    It calls the program once, in PyTorch, and builds nothing. `disable` names passes to skip.
    """
    options = Options.parse(None, {"disable": disable})
    if unknown := [name for name in options.disable if name not in pass_names()]:
        raise InputError(f"unknown pass '{unknown[0]}'; the passes are {', '.join(pass_names())}")
    report = Report()
    traced: list[CodeType] = []

    def describe_region(region: Region) -> Callable[..., Any]:
        _append(
            report,
            explain_graph(region.graph, region.device, region.callees, list(options.disable)),
        )
        return list  # The program that would call this is thrown away.

    def describe_graph(module: torch.fx.GraphModule) -> Callable[..., Any]:
        report.fx_graph += f"{module.graph}\n"
        report.node_counts["fx"] += len(module.graph.nodes)
        writer = ProgramWriter(module, options, describe_region)
        writer.write()
        report.fallbacks += writer.fallbacks
        return torch._functorch.aot_autograd.make_boxed_func(module)

    def backend(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        traced.append(InstructionTranslator.current_tx().f_code)
        return trace_to_aten(module, example_inputs, describe_graph, options)

    try:
        torch.compile(_callable_of(program), backend=backend, dynamic=False)(
            *inputs, **keyword_inputs
        )
    finally:
        for code in traced:  # Or they would count toward Dynamo's limit on recompiles.
            torch._C._dynamo.eval_frame.reset_code(code)
    return report


def _callable_of(program: Any) -> Callable[..., Any]:
    if isinstance(program, torch.export.ExportedProgram):
        return program.module()
    if isinstance(program, torch.fx.Graph):
        return torch.fx.GraphModule(
            program.owning_module or torch.nn.Module(), copy.deepcopy(program)
        )
    return program._orig_mod if isinstance(program, torch._dynamo.OptimizedModule) else program


def _append(report: Report, explanation: Any) -> None:
    for name in _TEXTS:
        setattr(report, name, getattr(report, name) + getattr(explanation, name))
    report.kernels += explanation.kernels
    report.library_calls += explanation.library_calls
    report.not_fused += explanation.not_fused
    report.node_counts.update(dict(explanation.node_counts))


def _tally(names: list[str]) -> list[str]:
    return [f"{count} x {name}" for name, count in Counter(names).items()]
