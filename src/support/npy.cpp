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

void set_npy_type(NpyArray& array, std::string_view descr) {
  constexpr std::string_view kKnown[] = {"b1", "i1", "i2", "i4", "i8", "u1", "u2",
                                         "u4", "u8", "f2", "f4", "f8", "V2"};
  if (descr.size() != 3 || std::ranges::count(kKnown, descr.substr(1)) == 0)
    fail("its dtype '{}' is not a boolean, an integer or a real number", descr.substr(0, 20));
  array.kind = descr[1];
  array.item_size = descr[2] - '0';
}

size_t npy_byte_count(const NpyArray& array) {
  size_t bytes = array.item_size;
  for (const int64_t size : array.shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) || bytes > kMaxNpyBytes)
      fail("its shape {} is over the limit of {} bytes", array.shape, kMaxNpyBytes);
  }
  return std::ranges::count(array.shape, 0) ? 0 : bytes;
}

std::vector<std::byte> from_column_major(const NpyArray& array) {
  std::vector<std::byte> rows(array.data.size());
  const size_t item = array.item_size;
  for (size_t source = 0; source < rows.size() / item; ++source) {
    size_t target = 0;
    size_t rest = source;
    for (const int64_t size : array.shape) {
      target = target * size + rest % size;
      rest /= size;
    }
    std::memcpy(&rows[target * item], &array.data[source * item], item);
  }
  return rows;
}

}  // namespace

std::string NpyArray::dtype_name() const {
  if (kind == 'b') return "bool";
  if (kind == 'V') return "bfloat16";
  return fmt::format("{}{}", kind == 'f' ? "float" : kind == 'i' ? "int" : "uint", item_size * 8);
}

NpyArray parse_npy(std::string_view contents) {
  const NpyHeader header = take_npy_header(contents);
  NpyArray array{.shape = header.shape()};
  set_npy_type(array, header.descr());

  const size_t bytes = npy_byte_count(array);
  if (contents.size() < bytes)
    fail("it is truncated: shape {} needs {} bytes, not {}", array.shape, bytes, contents.size());
  const auto* first = reinterpret_cast<const std::byte*>(contents.data());
  array.data.assign(first, first + bytes);

  if (header.descr().starts_with('>')) {
    for (auto item = array.data.begin(); item != array.data.end(); item += array.item_size)
      std::reverse(item, item + array.item_size);
  }
  if (array.kind == 'b') {
    for (std::byte& flag : array.data) flag = std::byte{flag != std::byte{0}};
  }
  if (header.fortran_order()) array.data = from_column_major(array);
  return array;
}

NpyArray read_npy(const std::filesystem::path& path) {
  const std::string contents = read_file(path, kMaxNpyBytes);
  try {
    return parse_npy(contents);
  } catch (const InputError& error) {
    fail("can't read {}: {}", path.string(), error.what());
  }
}

std::string format_npy(const NpyArray& array) {
  std::string header =
      fmt::format("{{'descr': '{}{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  array.item_size == 1 ? '|' : '<', array.kind, array.item_size,
                  fmt::join(array.shape, ", "), array.shape.size() == 1 ? "," : "");
  // The elements start at a multiple of 64 bytes; ten bytes come before the header.
  header.append(63 - (10 + header.size()) % 64, ' ').push_back('\n');

  std::string file(kNpyMagic);
  file += {1, 0, static_cast<char>(header.size()), static_cast<char>(header.size() >> 8)};
  file += header;
  file.append(reinterpret_cast<const char*>(array.data.data()), array.data.size());
  return file;
}

void write_npy(const std::filesystem::path& path, const NpyArray& array) {
  write_file_atomically(path, format_npy(array));
}

Tensor to_tensor(const NpyArray& array) {
  return Tensor::copy_of(parse_dtype(array.dtype_name()).value(), array.shape, array.data);
}

NpyArray to_array(const Tensor& tensor) {
  const DType dtype = tensor.dtype();
  return {.kind = dtype == DType::kBFloat16 ? 'V' : name_of(dtype).front(),
          .item_size = static_cast<int>(size_of(dtype)),
          .shape = tensor.shape(),
          .data = {tensor.bytes().begin(), tensor.bytes().end()}};
}

std::string safe_file_name(std::string_view name) {
  constexpr size_t kLongest = 240;
  std::string safe;
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a, which is the same in every build.
  for (const unsigned char letter : name) {
    hash = (hash ^ letter) * 0x100000001b3;
    if (letter < ' ' || std::strchr("/\\%\x7f", letter) || (letter == '.' && safe.empty())) {
      safe += fmt::format("%{:02X}", letter);
    } else {
      safe += static_cast<char>(letter);
    }
  }
  if (!safe.empty() && safe.size() <= kLongest) return safe;

  size_t kept = std::min(safe.size(), kLongest - 20);
  while (kept > 0 && (safe[kept] & 0xc0) == 0x80) --kept;  // Keep UTF-8 characters whole.
  return fmt::format("{}%-{:016x}", safe.substr(0, kept), hash);
}

}  // namespace sluice
