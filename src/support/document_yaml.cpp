#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <exception>
#include <map>
#include <sstream>

#include "support/document_tree.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace sluice {
namespace {

class YamlTreeBuilder : public YAML::EventHandler {
 public:
  using Kind = Value::Tree::Kind;

  explicit YamlTreeBuilder(Value::Tree& tree) : tree_(tree) {}

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (tree_.current < 0) return;  // An empty document, as a closing "---" leaves.
    begin_value(mark, anchor);
    tree_.add(Kind::kNull);
  }

  void OnScalar(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                const std::string& text) override {
    if (wants_key()) {
      tree_.next_key = tree_.store(text);
      has_key_ = true;
      return;
    }
    begin_value(mark, anchor);
    tree_.add(Kind::kText).text = tree_.store(text);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) refuse(mark, "an alias must name a value");
    for (int32_t open = tree_.current; open >= 0; open = tree_.nodes[open].parent)
      if (open == found->second) refuse(mark, "an alias is inside the value that it names");
    begin_value(mark, YAML::NullAnchor);
    copy(mark, found->second);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    begin_value(mark, anchor);
    tree_.open(Kind::kArray);
  }

  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    begin_value(mark, anchor);
    tree_.open(Kind::kObject);
  }

  void OnSequenceEnd() override { tree_.close(); }
  void OnMapEnd() override { tree_.close(); }

 private:
  [[noreturn]] void refuse(const YAML::Mark& mark, std::string_view problem) const {
    fail("{}: line {}: {}", tree_.origin, mark.line + 1, problem);
  }

  bool wants_key() const {
    return tree_.current >= 0 && tree_.nodes[tree_.current].kind == Kind::kObject && !has_key_;
  }

  void begin_value(const YAML::Mark& mark, YAML::anchor_t anchor) {
    if (wants_key()) refuse(mark, "a key must be text");
    if (tree_.current < 0 && !tree_.nodes.empty()) refuse(mark, "a second document starts here");
    has_key_ = false;
    if (anchor != YAML::NullAnchor) anchors_[anchor] = tree_.nodes.size();
  }

  void copy(const YAML::Mark& mark, int32_t index) {
    constexpr int kMaxCopies = 1 << 20;
    if (++copies_ > kMaxCopies) refuse(mark, "aliases expand to over a million values");
    const Value::Tree::Node node = tree_.nodes[index];
    if (node.kind != Kind::kArray && node.kind != Kind::kObject) {
      tree_.add(node.kind).text = node.text;
      return;
    }
    tree_.open(node.kind);
    for (int32_t i = index + 1; i < index + node.extent; i += tree_.nodes[i].extent) {
      tree_.next_key = tree_.nodes[i].key;
      copy(mark, i);
    }
    tree_.close();
  }

  Value::Tree& tree_;
  std::map<YAML::anchor_t, int32_t> anchors_;
  bool has_key_ = false;
  int copies_ = 0;
};

// The two mistakes that don't show in an editor.
const char* invisible_cause(std::string_view text) {
  if (text.find("\n\t") != text.npos) return " (YAML is indented with spaces, not tabs)";
  return text.find("\xC2\xA0") != text.npos ? " (the file has a no-break space)" : "";
}

std::shared_ptr<Value::Tree> parse_yaml_tree(std::string_view text, const std::string& origin) {
  if (text.find('\0') != text.npos) fail("{}: not text: it has a zero byte", origin);
  auto tree = std::make_shared<Value::Tree>();
  tree->origin = origin;
  std::string lines(text);
  for (size_t i = 0; i < lines.size(); ++i)  // yaml-cpp knows no line that ends in a bare CR.
    if (lines[i] == '\r' && lines[i + 1] != '\n') lines[i] = '\n';
  std::istringstream stream(lines);
  YamlTreeBuilder builder(*tree);
  try {
    YAML::Parser parser(stream);
    // yaml-cpp finds empty documents for ever in some bad text, such as a lone comma.
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents)
      if (documents > 8) fail("{}: not valid YAML: expected one document", origin);
  } catch (const YAML::Exception& error) {
    fail("{}: not valid YAML: line {}, column {}: {}{}", origin, error.mark.line + 1,
         error.mark.column + 1, error.msg, invisible_cause(text));
  }
  if (tree->nodes.empty()) fail("{}: it is empty", origin);
  return tree;
}

}  // namespace

Document Document::parse(std::string_view text, std::string origin) {
  std::string storage;
  text = decode_text(text, origin, storage);
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == text.npos || (text[first] != '{' && text[first] != '/'))
    return Document(parse_yaml_tree(text, origin));
  try {
    return parse_json(text, origin);
  } catch (const InputError&) {
    // It may be YAML's flow style. If it isn't, the complaint about JSON is the useful one.
    const std::exception_ptr complaint = std::current_exception();
    try {
      return Document(parse_yaml_tree(text, origin));
    } catch (const InputError&) {
      std::rethrow_exception(complaint);
    }
  }
}

Document Document::read(const std::filesystem::path& path) {
  return parse(read_file(path, kMaxBytes), path.string());
}

}  // namespace sluice
