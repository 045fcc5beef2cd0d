#include "support/npy.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "support/error.h"
#include "support/files.h"

namespace sluice {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kMaxNpyRank = 64;
constexpr size_t kMaxNpyBytes = size_t{1} << 36;

// Reads the header, a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
class NpyHeader {
 public:
  explicit NpyHeader(std::string_view text) : text_(text) {}

  std::string_view descr() const {
    const std::string_view rest = after("descr");
    if (rest.starts_with('[')) fail("it holds records, not numbers");
    return rest.substr(1, rest.find(rest.front(), 1) - 1);
  }

  bool fortran_order() const { return after("fortran_order").starts_with("True"); }

  std::vector<int64_t> shape() const {
    std::string_view rest = after("shape");
    if (!rest.starts_with('(')) fail("the shape in its header is not a tuple");
    std::vector<int64_t> shape;
    for (rest = skip(rest.substr(1), " "); !rest.starts_with(')'); rest = skip(rest, "L, ")) {
      int64_t size = 0;
      const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), size);
      if (error != std::errc() || size < 0) fail("the shape in its header has a bad size");
      if (shape.size() == kMaxNpyRank) fail("it has more than {} axes", kMaxNpyRank);
      shape.push_back(size);
      rest.remove_prefix(end - rest.data());
    }
    return shape;
  }

 private:
  static std::string_view skip(std::string_view text, std::string_view letters) {
    return text.substr(std::min(text.find_first_not_of(letters), text.size()));
  }

  std::string_view after(std::string_view key) const {
    const size_t start = text_.find(key);
    const size_t colon = start == text_.npos ? start : text_.find(':', start);
    const auto value = colon == text_.npos ? "" : skip(text_.substr(colon + 1), " ");
    if (value.empty()) fail("its header lacks '{}'", key);
    return value;
  }

  std::string_view text_;
};

// Splits off the header and leaves the elements in `contents`.
NpyHeader take_npy_header(std::string_view& contents) {
  if (contents.starts_with("PK")) fail("it is a zip archive such as .npz, not one .npy array");
  if (!contents.starts_with(kNpyMagic)) fail("it is not a .npy file");
  if (contents.size() < 12) fail("it is truncated");
  const int version = static_cast<unsigned char>(contents[6]);
  if (version < 1 || version > 3) fail("it has .npy version {}, and 1 to 3 are known", version);

  const size_t width = version == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, contents.data() + 8, width);
  contents.remove_prefix(8 + width);
  if (length > contents.size()) fail("it is truncated");
  const NpyHeader header(contents.substr(0, length));
  contents.remove_prefix(length);
  return header;
}

// Such as "f4". The first letter of a dtype's name is NumPy's kind.
std::string npy_code(DType dtype) {
  const char kind = dtype == DType::kBFloat16 ? 'V' : name_of(dtype).front();
  return fmt::format("{}{}", kind, size_of(dtype));
}

DType npy_dtype(std::string_view descr) {
  for (int index = 0; index <= int(DType::kFloat64) && !descr.empty(); ++index)
    if (npy_code(DType(index)) == descr.substr(1)) return DType(index);
  fail("its dtype '{}' is not a boolean, an integer or a real number", descr.substr(0, 20));
}

size_t npy_byte_count(DType dtype, const Tensor::Dims& shape) {
  size_t bytes = size_of(dtype);
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) || bytes > kMaxNpyBytes)
      fail("its shape {} is over the limit of {} bytes", shape, kMaxNpyBytes);
  }
  return std::ranges::count(shape, 0) ? 0 : bytes;
}

Tensor from_column_major(const Tensor& columns) {
  Tensor rows(columns.dtype(), columns.shape());
  const size_t item = size_of(rows.dtype());
  for (int64_t source = 0; source < rows.numel(); ++source) {
    int64_t target = 0, rest = source;
    for (const int64_t size : rows.shape()) {
      target = target * size + rest % size;
      rest /= size;
    }
    std::memcpy(rows.data() + target * item, columns.data() + source * item, item);
  }
  return rows;
}

}  // namespace

Tensor parse_npy(std::string_view contents) {
  const NpyHeader header = take_npy_header(contents);
  const Tensor::Dims shape = header.shape();
  const DType dtype = npy_dtype(header.descr());
  const size_t bytes = npy_byte_count(dtype, shape), item = size_of(dtype);
  if (contents.size() < bytes)
    fail("it is truncated: shape {} needs {} bytes, not {}", shape, bytes, contents.size());

  // Any byte but zero is true.
  const DType stored = dtype == DType::kBool ? DType::kUInt8 : dtype;
  Tensor tensor = Tensor::copy_of(stored, shape, std::as_bytes(std::span(contents)).first(bytes));
  if (header.descr().starts_with('>')) {
    for (std::byte* at = tensor.data(); at != tensor.data() + bytes; at += item)
      std::reverse(at, at + item);
  }
  return (header.fortran_order() ? from_column_major(tensor) : tensor).cast(dtype);
}

Tensor read_npy(const std::filesystem::path& path) {
  const std::string contents = read_file(path, kMaxNpyBytes);
  try {
    return parse_npy(contents);
  } catch (const InputError& error) {
    fail("can't read {}: {}", path.string(), error.what());
  }
}

std::string format_npy(const Tensor& tensor) {
  std::string header =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  size_of(tensor.dtype()) == 1 ? '|' : '<', npy_code(tensor.dtype()),
                  fmt::join(tensor.shape(), ", "), tensor.rank() == 1 ? "," : "");
  // The elements start at a multiple of 64 bytes; ten bytes come before the header.
  header.append(63 - (10 + header.size()) % 64, ' ').push_back('\n');

  std::string file(kNpyMagic);
  file += {1, 0, static_cast<char>(header.size()), static_cast<char>(header.size() >> 8)};
  file += header;
  file.append(reinterpret_cast<const char*>(tensor.data()), tensor.nbytes());
  return file;
}

}  // namespace sluice
