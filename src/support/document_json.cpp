#include <algorithm>
#include <nlohmann/json.hpp>

#include "support/document_tree.h"
#include "support/error.h"
#include "support/files.h"
#include "support/json.h"
#include "support/text.h"

namespace sluice {
namespace {

// nlohmann's SAX interface.
class JsonTreeBuilder {
 public:
  using Kind = Value::Tree::Kind;

  JsonTreeBuilder(Value::Tree& tree, const std::vector<std::string_view>& streamed_keys,
                  const std::function<void(Value)>& take)
      : tree_(tree), streamed_keys_(streamed_keys), take_(take) {}

  bool null() { return finish(tree_.add(Kind::kNull)); }
  bool boolean(bool value) { return add_integer(Kind::kBoolean, value); }
  bool number_integer(int64_t value) { return add_integer(Kind::kInteger, value); }
  bool number_unsigned(uint64_t value) {
    return std::in_range<int64_t>(value) ? number_integer(value) : number_float(value, {});
  }
  bool number_float(double value, const std::string&) {
    auto& node = tree_.add(Kind::kReal);
    node.real = value;
    return finish(node);
  }
  bool string(const std::string& text) {
    auto& node = tree_.add(Kind::kText);
    node.text = tree_.store(text);
    return finish(node);
  }
  bool binary(const nlohmann::json::binary_t&) { return false; }
  bool key(const std::string& name) {
    tree_.next_key = tree_.store(name);
    return true;
  }
  bool start_object(size_t) { return open(Kind::kObject); }
  bool start_array(size_t) { return open(Kind::kArray); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool parse_error(size_t, const std::string&, const nlohmann::json::exception& error) {
    const std::string_view message = error.what();  // After the exception's own name in brackets.
    fail("{}: not valid JSON: {}", tree_.origin, message.substr(message.find("] ") + 2, 300));
  }

 private:
  bool add_integer(Kind kind, int64_t value) {
    auto& node = tree_.add(kind);
    node.integer = value;
    return finish(node);
  }

  bool open(Kind kind) {
    tree_.open(kind);
    const std::string_view key = tree_.view(tree_.nodes.back().key);
    if (kind == Kind::kArray && tree_.depth == (key.empty() ? 1 : 2) &&
        std::ranges::count(streamed_keys_, key)) {
      streamed_ = tree_.current;
      kept_strings_ = tree_.strings.size();
    }
    return true;
  }

  bool close() {
    const int32_t closed = tree_.current;
    tree_.close();
    return finish(tree_.nodes[closed]);
  }

  bool finish(const Value::Tree::Node& node) {
    if (node.parent == streamed_) {
      take_(Value(&tree_, streamed_ + 1));
      tree_.nodes.resize(streamed_ + 1);
      tree_.strings.resize(kept_strings_);
    }
    return true;
  }

  Value::Tree& tree_;
  const std::vector<std::string_view>& streamed_keys_;
  const std::function<void(Value)>& take_;
  int32_t streamed_ = -2;  // No node's parent.
  size_t kept_strings_ = 0;
};

}  // namespace

Document Document::stream_json(std::string_view text, std::string origin,
                               const std::vector<std::string_view>& keys,
                               const std::function<void(Value)>& take) {
  const auto tree = std::make_shared<Value::Tree>();
  tree->origin = std::move(origin);
  std::string storage;
  text = decode_text(text, tree->origin, storage);
  if (text.find_first_not_of(" \t\r\n") == text.npos) fail("{}: it is empty", tree->origin);
  if (text.find('\0') != text.npos) fail("{}: not text: it has a zero byte", tree->origin);
  JsonTreeBuilder builder(*tree, keys, take);
  nlohmann::json::sax_parse(text.begin(), text.end(), &builder,
                            nlohmann::json::input_format_t::json, /*strict=*/true,
                            /*ignore_comments=*/true);
  return Document(tree);
}

Document Document::parse_json(std::string_view text, std::string origin) {
  return stream_json(text, std::move(origin), {}, nullptr);
}

Document Document::read_json(const std::filesystem::path& path) {
  return parse_json(read_file(path, kMaxBytes), path.string());
}

std::string json_quoted(std::string_view text) { return json_text(text); }

}  // namespace sluice
