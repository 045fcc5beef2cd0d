#pragma once

#include <cudnn.h>

#include <memory>
#include <span>
#include <vector>

#include "share/profile/profile.h"

namespace sluice::share {

// A descriptor of cuDNN's graph API, as the program set it up. A plan can't be asked what it
// computes, so this is followed from tensors to operations, a graph, an engine and the plan.
struct Recipe {
  struct Attribute {
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    int64_t count;
    std::vector<std::byte> bytes;                      // Empty for a type of unknown size.
    std::vector<std::shared_ptr<const Recipe>> parts;  // Where the values are descriptors.
  };

  cudnnBackendDescriptorType_t type;
  std::vector<Attribute> attributes;

  // Replaces an earlier value, and leaves the parts to the caller.
  Attribute& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
                 const void* values);

  // These give nothing for an attribute that wasn't set.
  const Attribute* find(cudnnBackendAttributeName_t name) const;
  const Recipe* only_part(cudnnBackendAttributeName_t name) const;
  template <class Value>
  std::span<const Value> values(cudnnBackendAttributeName_t name) const {
    const Attribute* found = find(name);
    if (!found) return {};
    return {reinterpret_cast<const Value*>(found->bytes.data()),
            found->bytes.size() / sizeof(Value)};
  }
  template <class Value>
  Value value(cudnnBackendAttributeName_t name) const {
    const std::span all = values<Value>(name);
    return all.empty() ? Value() : all.front();
  }

  // The operation graph among its parts, at any depth.
  std::shared_ptr<const Recipe> graph() const;
};

// A tensor's size, from either of cuDNN's interfaces.
struct Extent {
  double elements = 0;
  double first = 1;  // The batch or, of a filter, its output channels.
  double last = 0;
  double element_size = 0;

  Extent() = default;
  explicit Extent(const Recipe* tensor);
  template <class Size>
  Extent(std::span<const Size> sizes, cudnnDataType_t type) : element_size(size_of(type)) {
    if (sizes.empty()) return;
    elements = 1;
    for (const Size size : sizes) elements *= static_cast<double>(size);
    first = std::max<double>(sizes.front(), 1);
    last = static_cast<double>(sizes.back());
  }

  double bytes() const { return elements * element_size; }

 private:
  static double size_of(cudnnDataType_t type);
};

// Forward or backward, each element of y meets each weight of its channel once.
inline double convolution_flops(const Extent& filter, const Extent& y) {
  return 2 * y.elements * filter.elements / filter.first;
}

// The attributes that hold a kind of convolution's tensors, or their gradients.
struct ConvolutionRoles {
  cudnnBackendDescriptorType_t operation;
  cudnnBackendAttributeName_t x, filter, y;
};

// Null for any other operation.
const ConvolutionRoles* convolution_roles(const Recipe& operation);

// Of the operation that is all of a forward attention. Headers before 9.13 lack them.
namespace fused_attention {
constexpr auto kQueries = cudnnBackendAttributeName_t(2800),
               kKeys = cudnnBackendAttributeName_t(2801),
               kOutput = cudnnBackendAttributeName_t(2803),
               kStatistics = cudnnBackendAttributeName_t(2804),
               kScale = cudnnBackendAttributeName_t(2805);
}  // namespace fused_attention

// Of all the convolutions, matmuls, attentions and stored tensors in it.
Cost cost_of(const Recipe& recipe);

// Whether all that is set in it, at any depth, is known to mean the same for a slice of the batch.
// `also_safe` has the first and last of further runs of attributes, which the caller has checked.
using AttributeRun = std::pair<int, int>;
bool is_safe_in_slices(const Recipe& recipe, std::span<const AttributeRun> also_safe = {});
// All the values in it.
std::string key_of(const Recipe& recipe);

}  // namespace sluice::share
