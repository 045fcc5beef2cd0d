#include "onnx/weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "onnx/errors.h"
#include "support/text.h"

namespace sluice::onnx {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLeastUnalignedElements = 4096;  // Passes read smaller constants directly.
constexpr int64_t kMaxSparseElements = int64_t{1} << 28;

// Each entry of a typed field holds `width` bytes. So int32_data gives float16's bit patterns.
template <class Field>
Borrowed low_bytes(const Field& field, size_t width) {
  auto bytes = std::make_shared<std::string>(field.size() * width, '\0');
  for (int i = 0; i < field.size(); ++i) std::memcpy(bytes->data() + i * width, &field[i], width);
  return {*bytes, bytes};
}

Borrowed inline_data(const ::onnx::TensorProto& proto, DType dtype) {
  if (proto.has_raw_data()) {
    auto bytes = std::make_shared<std::string>(proto.raw_data());
    return {*bytes, bytes};
  }
  switch (dtype) {
    case DType::kFloat32: return low_bytes(proto.float_data(), 4);
    case DType::kFloat64: return low_bytes(proto.double_data(), 8);
    case DType::kInt64: return low_bytes(proto.int64_data(), 8);
    case DType::kUInt32:
    case DType::kUInt64: return low_bytes(proto.uint64_data(), size_of(dtype));
    default: return low_bytes(proto.int32_data(), size_of(dtype));
  }
}

Tensor widen_narrow_integers(ElementType type, const Tensor::Dims& shape, std::string_view packed) {
  Tensor wide(type.dtype, shape);
  const int spare = 8 - type.bits;
  for (int64_t i = 0; i < wide.numel(); ++i) {
    const int64_t bit = i * type.bits;
    const uint8_t top = static_cast<uint8_t>(packed[bit / 8]) >> (bit % 8) << spare;
    wide.data()[i] = std::byte(is_unsigned(type.dtype) ? top >> spare : int8_t(top) >> spare);
  }
  return wide;
}

size_t parse_byte_count(const std::string& key, const std::string& text) {
  const std::optional<size_t> count = parse_number<size_t>(text);
  if (!count) fail("the {} of its external data is '{}', not a count of bytes", key, text);
  return *count;
}

bool climbs_out(const fs::path& relative) {
  return relative.empty() || relative.is_absolute() || *relative.begin() == "..";
}

}  // namespace

Weight WeightReader::read(const ::onnx::TensorProto& proto, const std::optional<Borrowed>& raw_data,
                          bool may_be_unaligned) try {
  const ElementType type = element_type(proto.data_type());
  if (proto.dims_size() > kMaxRank) fail("it has more than {} axes", kMaxRank);
  const Tensor::Dims shape(proto.dims().begin(), proto.dims().end());
  const int64_t count = checked_numel(shape);
  const size_t length = type.bits ? (count * type.bits + 7) / 8 : count * size_of(type.dtype);

  const bool is_external = proto.data_location() == ::onnx::TensorProto::EXTERNAL;
  const Borrowed data = is_external ? external_data(proto, length)
                        : raw_data  ? *raw_data
                                    : inline_data(proto, type.dtype);
  if (data.bytes.size() != length)
    fail("{}{} takes {} bytes, but it has {}", type.dtype, shape, length, data.bytes.size());

  Tensor tensor;
  if (type.bits) {
    tensor = widen_narrow_integers(type, shape, data.bytes);
  } else if (type.dtype == DType::kBool) {  // Any byte but zero is true.
    tensor = Tensor::view(DType::kUInt8, shape, data.bytes.data()).cast(DType::kBool);
  } else {
    tensor = Tensor::unaligned_view(type.dtype, shape, data.bytes.data(), data.owner);
    if (!may_be_unaligned || count < kLeastUnalignedElements) tensor = tensor.aligned();
  }
  if (static_cast<const void*>(tensor.data()) != data.bytes.data())
    MappedFile::release(data.bytes.data(), length);
  return {tensor, type.bits};
} catch (const InputError&) {
  rethrow_within(fmt::format("tensor '{}'", proto.name()));
}

Weight WeightReader::read(const ::onnx::SparseTensorProto& proto) {
  const std::string& name = proto.values().name();
  const Tensor::Dims shape(proto.dims().begin(), proto.dims().end());
  if (shape.size() > kMaxRank || checked_numel(shape) > kMaxSparseElements)
    fail("sparse tensor '{}' is over the limit of {} elements", name, kMaxSparseElements);
  const Weight values = read(proto.values());
  const Tensor indices = read(proto.indices()).tensor;

  // An index is either flat or one coordinate for each axis.
  const Tensor::Dims bounds = indices.rank() == 2 ? shape : Tensor::Dims{checked_numel(shape)};
  if (indices.numel() != values.tensor.numel() * std::ssize(bounds))
    fail("sparse tensor '{}' has indices that don't fit its values", name);
  Tensor dense(values.tensor.dtype(), shape);
  const size_t width = size_of(dense.dtype());
  auto coordinate = indices.values<int64_t>().begin();
  for (int64_t i = 0; i < values.tensor.numel(); ++i) {
    int64_t flat = 0;
    for (const int64_t bound : bounds) {
      if (*coordinate < 0 || *coordinate >= bound)
        fail("sparse tensor '{}' has an index out of range", name);
      flat = flat * bound + *coordinate++;
    }
    std::memcpy(dense.data() + flat * width, values.tensor.data() + i * width, width);
  }
  return {dense, values.bits};
}

Borrowed WeightReader::external_data(const ::onnx::TensorProto& proto, size_t expected_length) {
  std::string location;
  size_t offset = 0;
  size_t length = expected_length;
  for (const auto& entry : proto.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = parse_byte_count(entry.key(), entry.value());
    if (entry.key() == "length") length = parse_byte_count(entry.key(), entry.value());
  }
  auto& file = files_[location];
  if (!file) file = std::make_shared<MappedFile>(locate(location));

  const std::string_view contents = file->contents();
  refuse_lfs_pointer(contents, fmt::format("its data file '{}'", location));
  if (offset > contents.size() || length > contents.size() - offset) {
    fail("{} bytes at offset {} run past the end of '{}', which has {}: is it truncated?", length,
         offset, location, contents.size());
  }
  return {contents.substr(offset, length), file};
}

fs::path WeightReader::locate(const std::string& location) const {
  const fs::path relative = fs::path(location).lexically_normal();
  if (climbs_out(relative) || location.find('\0') != location.npos)
    fail("its data file '{}' is outside the model's folder", location);
  if (folders_.empty())
    fail("its data is in the file '{}', but the model was given without a folder", location);

  for (const fs::path& folder : folders_) {
    std::error_code missing;
    const fs::path real = fs::canonical(folder / relative, missing);
    if (missing) continue;
    const auto holds_it = [&](const fs::path& home) {
      return !climbs_out(real.lexically_relative(home));
    };
    if (std::ranges::any_of(folders_, holds_it)) return real;
    fail("its data file '{}' links to {}, outside the model's folder", location, real.string());
  }
  fail("its data file {} is missing", (folders_.front() / relative).string());
}

void refuse_lfs_pointer(std::string_view contents, std::string_view subject) {
  if (contents.starts_with("version https://git-lfs"))
    fail("{} is a Git LFS pointer: run `git lfs pull` to fetch the real file", subject);
}

}  // namespace sluice::onnx
