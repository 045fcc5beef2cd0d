#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::npu {

// The leaves of a QConfig. One that is absent comes from the level above. 32 bits means float32.
struct Widths {
  std::optional<int> weight, activation, kv;
  std::optional<int> vector;      // Of tensors that only vector engines read. 16 is float16.
  std::optional<int> group_size;  // Weights that share a scale, along K; 0 for a whole channel.

  void override_with(const Widths& other);
};

// How wide each number is: globally, by layer and by head. The most specific setting wins.
struct QConfig {
  struct Override {
    std::string layers;  // A layer's name, the path of a module around layers, or a glob.
    Widths widths;
    std::map<int, Widths> heads;

    bool covers(const std::string& layer) const;
  };

  std::string origin;  // For messages.
  Widths defaults{8, 8, 8};
  std::vector<Override> overrides;

  // The overrides that cover a layer, from the least specific to the most.
  std::vector<const Override*> overrides_of(const std::string& layer) const;
  Widths widths_of(const std::string& layer, std::optional<int> head = {}) const;
  bool has_narrow_weights() const;  // Under 8 bits.
};

// "w8a8", "w4a8", "fp32", or the path of a JSON or YAML file.
QConfig load_qconfig(const std::string& preset_or_path);
// The text of such a file. `origin` names it in errors.
QConfig parse_qconfig(std::string_view text, const std::string& origin);

// The text of a file that reads as it.
std::string to_json(const QConfig& qconfig);

// A key is the name of a leaf of the defaults, perhaps after "qconfig.".
bool is_qconfig_key(std::string_view key);
void set_qconfig_key(QConfig& qconfig, std::string_view key, std::string_view value);

}  // namespace sluice::npu
