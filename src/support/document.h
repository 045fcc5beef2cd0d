#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// JSON and YAML files that people write. Every mistake is an InputError that says where it is, as
// in "npu.yaml: dma.t_setup: expected a whole number, not 'fast'".
namespace sluice {

// A value in a document. It is a view: the Document must outlive it.
class Value {
 public:
  struct Tree;
  Value(const Tree* tree, int32_t index) : tree_(tree), index_(index) {}

  // False for a member that is absent or null.
  explicit operator bool() const;
  bool exists() const { return !absent_; }  // Even as null.
  bool is_object() const;
  bool is_array() const;
  bool is_number() const;
  bool is_text() const;

  // The member of an object, which may be absent. Reading an absent value is an error that names
  // it.
  Value operator[](std::string_view key) const;
  std::vector<Value> members() const;  // Of an object, in the file's order. Null has none.
  std::vector<Value> items() const;    // Of an array. Null has none.
  std::string_view key() const;        // Of a member.
  // Refuses any other member, naming it and the nearest known key.
  void allow_keys(std::span<const std::string_view> known) const;
  void allow_keys(std::initializer_list<std::string_view> known) const {
    allow_keys(std::span(known.begin(), known.size()));
  }

  // Whole numbers may be written as 1e9, 64.0 or "64".
  int64_t integer(int64_t low = std::numeric_limits<int64_t>::min(),
                  int64_t high = std::numeric_limits<int64_t>::max()) const;
  double number() const;
  bool boolean() const;
  std::string_view text() const;
  // The index of its text, in any case, among lower-case names.
  size_t choice(std::span<const std::string_view> names) const;
  // For a format's `version`, which may be absent.
  void refuse_newer_than(int newest) const;

  // Throws "ORIGIN: PATH: problem".
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  [[noreturn]] void expected(std::string_view what) const;
  std::vector<Value> children() const;

  const Tree* tree_;
  bool absent_ = false;
  int32_t index_;             // Of the value, or of its object if it is absent.
  std::string_view missing_;  // The key of an absent member.
};

// Text may be UTF-8, with or without a byte order mark, or UTF-16. Repeated keys are refused.
// `origin` names the text in errors.
class Document {
 public:
  static constexpr size_t kMaxBytes = 64 << 20;
  static constexpr size_t kMaxValues = 1 << 24;
  static constexpr int kMaxDepth = 64;

  // These three need only sluice_support.
  static Document parse_json(std::string_view text, std::string origin);
  static Document read_json(const std::filesystem::path& path);
  // For long files: hands over each item of the root's arrays `keys` and keeps none of them.
  // The empty key stands for a root that is itself an array.
  static Document stream_json(std::string_view text, std::string origin,
                              const std::vector<std::string_view>& keys,
                              const std::function<void(Value)>& take);

  // JSON or YAML. These two need sluice_yaml.
  static Document parse(std::string_view text, std::string origin);
  static Document read(const std::filesystem::path& path);

  Value root() const { return {tree_.get(), 0}; }

 private:
  explicit Document(std::shared_ptr<const Value::Tree> tree) : tree_(std::move(tree)) {}

  std::shared_ptr<const Value::Tree> tree_;
};

// A JSON string, quotes included. Bytes that aren't UTF-8 become U+FFFD.
std::string json_quoted(std::string_view text);

}  // namespace sluice
