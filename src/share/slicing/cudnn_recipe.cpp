#include "share/slicing/cudnn_recipe.h"

#include <algorithm>

#include "share/slicing/slicer.h"
#include "support/log.h"

namespace sluice::share {
namespace {

constexpr ConvolutionRoles kConvolutions[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY}};

// The first and last of each run of attributes that slices repeat, or that only led to the engine.
constexpr AttributeRun kSafeAttributes[] = {
    {CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS},
    {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH},
    {CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_ATTR_ENGINECFG_ENGINE},
    {CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES},
    {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG},
    {CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE},
    {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
    {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_ATTR_OPERATIONGRAPH_OPS},
    {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_ATTR_TENSOR_STRIDES},
    {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_ATTR_TENSOR_UNIQUE_ID},
    {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS},
    {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_ATTR_VARIANT_PACK_WORKSPACE},
    {CUDNN_ATTR_ENGINE_OPERATION_GRAPH, CUDNN_ATTR_ENGINE_GLOBAL_INDEX}};
// Front ends set these to their defaults, which are zero.
constexpr int kSafeIfZero[] = {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_ATTR_TENSOR_IS_BY_VALUE,
                               CUDNN_ATTR_TENSOR_REORDERING_MODE,
                               CUDNN_ATTR_OPERATIONGRAPH_IS_DYNAMIC_SHAPE_ENABLED};

bool is_safe(const Recipe::Attribute& attribute, std::span<const AttributeRun> also_safe) {
  const int name = attribute.name;
  const auto has_it = [&](AttributeRun run) { return name >= run.first && name <= run.second; };
  if (attribute.type == CUDNN_TYPE_BACKEND_DESCRIPTOR &&
      std::ssize(attribute.parts) != attribute.count)
    return false;
  const bool is_zero =
      std::ranges::all_of(attribute.bytes, [](std::byte one) { return one == std::byte{}; });
  return std::ranges::any_of(kSafeAttributes, has_it) || std::ranges::any_of(also_safe, has_it) ||
         (is_zero && std::ranges::count(kSafeIfZero, name));
}

size_t value_size(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN: return 1;
    case CUDNN_TYPE_FLOAT:
    case CUDNN_TYPE_INT32:
    case CUDNN_TYPE_POINTWISE_MODE:
    case CUDNN_TYPE_NAN_PROPOGATION:
    case CUDNN_TYPE_REDUCTION_OPERATOR_TYPE:
    case CUDNN_TYPE_DATA_TYPE:
    case CUDNN_TYPE_CONVOLUTION_MODE:
    case CUDNN_TYPE_TENSOR_REORDERING_MODE: return 4;
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR: return 8;
    default: return 0;
  }
}

double flops_of(const Recipe& operation) {
  const auto extent = [&](auto role) { return Extent(operation.only_part(role)); };
  if (const ConvolutionRoles* roles = convolution_roles(operation)) {
    return convolution_flops(extent(roles->filter), extent(roles->y));
  }
  if (const Recipe* keys = operation.only_part(fused_attention::kKeys)) {
    const std::span sizes = keys->values<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS);
    // Its two matmuls, over all the keys of a head, whichever way they are stored.
    const Extent queries = extent(fused_attention::kQueries);
    return sizes.size() == 4
               ? 4 * queries.elements / queries.last * static_cast<double>(sizes[2] * sizes[3])
               : 0;
  }
  return 2 * extent(CUDNN_ATTR_OPERATION_MATMUL_CDESC).elements *
         extent(CUDNN_ATTR_OPERATION_MATMUL_ADESC).last;
}

}  // namespace

Recipe::Attribute& Recipe::set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                               int64_t count, const void* values) {
  std::erase_if(attributes, [&](const Attribute& earlier) { return earlier.name == name; });
  const auto* bytes = static_cast<const std::byte*>(values);
  return attributes.emplace_back(name, type, count,
                                 std::vector(bytes, bytes + count * value_size(type)));
}

const Recipe::Attribute* Recipe::find(cudnnBackendAttributeName_t name) const {
  const auto found = std::ranges::find(attributes, name, &Attribute::name);
  return found == attributes.end() ? nullptr : &*found;
}

const Recipe* Recipe::only_part(cudnnBackendAttributeName_t name) const {
  const Attribute* found = find(name);
  return found && found->count == 1 && !found->parts.empty() ? found->parts[0].get() : nullptr;
}

std::shared_ptr<const Recipe> Recipe::graph() const {
  for (const Attribute& attribute : attributes) {
    for (const auto& part : attribute.parts) {
      if (part->type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) return part;
      if (auto deeper = part->graph()) return deeper;
    }
  }
  return nullptr;
}

Extent::Extent(const Recipe* tensor) {
  if (!tensor) return;
  *this = {tensor->values<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS),
           tensor->value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE)};
}

double Extent::size_of(cudnnDataType_t type) {
  const bool is_half = type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16;
  const bool is_byte = type == CUDNN_DATA_INT8 || type == CUDNN_DATA_UINT8;
  return type == CUDNN_DATA_DOUBLE ? 8 : is_half ? 2 : is_byte ? 1 : 4;
}

const ConvolutionRoles* convolution_roles(const Recipe& operation) {
  const auto* found =
      std::ranges::find(kConvolutions, operation.type, &ConvolutionRoles::operation);
  return found == std::end(kConvolutions) ? nullptr : found;
}

Cost cost_of(const Recipe& recipe) {
  const bool is_virtual = recipe.value<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL);
  Cost cost{flops_of(recipe), is_virtual ? 0 : Extent(&recipe).bytes()};
  for (const Recipe::Attribute& attribute : recipe.attributes) {
    for (const auto& part : attribute.parts) cost += cost_of(*part);
  }
  return cost;
}

bool is_safe_in_slices(const Recipe& recipe, std::span<const AttributeRun> also_safe) {
  for (const Recipe::Attribute& attribute : recipe.attributes) {
    if (!is_safe(attribute, also_safe)) {
      log::debug("a cuDNN call runs whole, since it sets attribute {}", int{attribute.name});
      return false;
    }
    for (const auto& part : attribute.parts) {
      if (!is_safe_in_slices(*part, also_safe)) return false;
    }
  }
  return true;
}

std::string key_of(const Recipe& recipe) {
  std::string key;
  for (const Recipe::Attribute& attribute : recipe.attributes) {
    append_bytes(key, attribute.name, attribute.count);
    key.append(reinterpret_cast<const char*>(attribute.bytes.data()), attribute.bytes.size());
    for (const auto& part : attribute.parts) key += key_of(*part);
  }
  return key;
}

}  // namespace sluice::share
