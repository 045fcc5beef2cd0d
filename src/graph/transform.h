#pragma once

#include <functional>
#include <map>

#include "graph/graph.h"

// Passes over graphs. Each leaves its argument alone, and keeps inputs, outputs and node names.
namespace sluice::graph {

// Gives the value, in the new graph, that stands for `node` of the old one, or null to have the
// node copied. `operands` are already in the new graph. Inputs are always copied.
using Rebuilder =
    std::function<Value(Graph& into, const Node& node, std::span<const Value> operands)>;
Graph rebuild(const Graph& graph, const Rebuilder& rebuilder);

// Adds what the composite `node` means, applied to `operands`, to their graph. The nodes added may
// be simpler composites.
Value decomposition(const Node& node, std::span<const Value> operands);
// Leaves only primitives, and the composites that `keep` wants whole.
Graph decompose(const Graph& graph, const std::function<bool(const Node&)>& keep = nullptr);

// The inputs that `values` names become constants.
Graph with_constant_inputs(const Graph& graph, const std::map<std::string, Tensor>& values);
// Replaces every symbol by its value.
Graph specialize(const Graph& graph, std::span<const int64_t> symbols);

Graph eliminate_dead_code(const Graph& graph);
Graph eliminate_common_subexpressions(const Graph& graph);
// Evaluates nodes whose operands are all constant, unless that takes more memory than it frees.
// Dequantize stays, so that quantized weights keep their scales. So do views of large constants,
// unless `fold_large_views`: a view costs nothing, and its constant may be a mapped file.
Graph fold_constants(const Graph& graph, bool fold_large_views = false);
// Algebraic identities that hold exactly, such as x * 1 and a reshape of a reshape.
Graph simplify(const Graph& graph);
// MulAdd, AddSigmoid and MulAddSigmoid, where the values between have one user.
Graph fuse_elementwise(const Graph& graph);

// Where both factors of a matmul or convolution are quantized bytes, multiplies the bytes and
// applies zero points and scales to the sums. It must come before constants are folded.
Graph multiply_bytes(const Graph& graph);
// After that, keeps bytes as bytes: a convolution whose sums are scaled and quantized again becomes
// one Call (see cpu_calls.h), and a max pool between equal scales compares the bytes.
Graph keep_bytes(const Graph& graph);

// Turns matmuls of one tensor with several weights, such as those for Q, K and V, into one.
Graph merge_matmuls(const Graph& graph);
// Gives large matmuls of halves rows of whole 16-byte units, which tensor cores need for speed.
// With `any_result_rows`, it leaves x times a transposed weight if only the result's are odd.
Graph align_matmuls(const Graph& graph, bool any_result_rows = false);
// Whether a result is large enough to be left so. The library then has to cope with its rows.
bool keeps_odd_rows(int64_t rows, int64_t columns);
// Tensor cores idle on an image's three colours. This gives a strided convolution of halves more
// channels, by making each block of pixels that it steps over into one.
Graph fold_strides(const Graph& graph);
// Puts a matmul's activation right after it, as one op, so that a library can absorb it.
Graph expose_activations(const Graph& graph);

}  // namespace sluice::graph
