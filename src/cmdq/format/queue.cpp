#include "cmdq/format/queue.h"

#include <unordered_map>

#include "cmdq/format/entry_json.h"
#include "cmdq/format/fields.h"
#include "cmdq/format/stamp.h"
#include "support/error.h"
#include "support/files.h"

namespace sluice::cmdq {
namespace {

constexpr size_t kMaxQueueBytes = size_t{16} << 30;
constexpr int64_t kMaxEntries = 1 << 26;

void describe_layer(auto& io, auto& layer) {
  io.required("id", layer.name);
  io.optional("op_type", layer.op_type);
  io.required("macs", layer.macs);
  io.required("weight_bytes", layer.weight_bytes);
  io.optional("macs_per_token", layer.macs_per_token);
  io.optional("kv_bytes_per_token", layer.kv_bytes_per_token);
  io.required("qbits_weight", layer.qbits_weight);
  io.required("qbits_activation", layer.qbits_activation);
  io.optional("weight_error", layer.weight_error);
  io.optional("activation_error", layer.activation_error);
}

void describe_metadata(auto& io, auto& queue) {
  io.optional("graph_name", queue.graph_name, {});
  io.optional("tokens_per_run", queue.tokens);
  io.optional("max_position", queue.max_position);
  io.optional("default_weight_qbits", queue.qbits_weight);
  io.optional("default_activation_qbits", queue.qbits_activation);
  io.optional("default_kv_qbits", queue.qbits_kv);
}

Json metadata_json(const Queue& queue) {
  Json metadata{{"version", "1.0"}, {"generated_by", "sluice"}};
  FieldWriter io(metadata);
  describe_metadata(io, queue);
  if (queue.has_roofline) {
    io.records("roofline_layers", queue.layers,
               [](FieldWriter& fields, const Layer& layer) { describe_layer(fields, layer); });
  }
  return metadata;
}

Json entry_json(const Queue& queue, int64_t id) {
  const Entry& entry = queue.entries[id];
  Json object = Json::object();
  FieldWriter io(object);
  io.required("id", id);
  io.required("opcode", info(entry.opcode).name);
  io.required("layer_id", entry.layer < 0 ? Json() : Json(queue.layers.at(entry.layer).name));
  io.required("deps_before", entry.deps);
  write_command(object, entry);
  return object;
}

class QueueReader {
 public:
  Queue read(std::string_view text, const std::string& origin, std::string* stamp = nullptr) {
    // A newer format's entries may look wrong, and its version may come after them.
    std::exception_ptr first_mistake;
    const Document document = Document::stream_json(text, origin, {"cmdq"}, [&](Value object) {
      try {
        if (!first_mistake) read_entry(object);
      } catch (const InputError&) {
        first_mistake = std::current_exception();
      }
    });
    const Value root = document.root();
    check_version(root["metadata"]["version"]);
    if (first_mistake) std::rethrow_exception(first_mistake);
    if (!root["cmdq"].is_array()) root["cmdq"].refuse("expected a list of entries");
    if (last_linked_ >= std::ssize(queue_.entries))
      fail("{}: cmdq[{}].deps_after: there is no entry {}", origin, last_linker_, last_linked_);
    read_metadata(root["metadata"]);
    if (const Value given = root["metadata"]["stamp"]; stamp && given) *stamp = given.text();
    complete_plain_stores();
    return std::move(queue_);
  }

 private:
  static void check_version(const Value& version) {
    if (!version) return;
    const double number = version.is_number()
                              ? version.number()
                              : std::strtol(std::string(version.text()).c_str(), nullptr, 10);
    if (number >= 2) version.refuse("it is newer than this Sluice reads (1.0)");
    if (number < 1) version.refuse("expected 1.0");
  }

  int32_t layer_named(const Value& name) {
    const std::string text = name.is_number() && !name.is_text() ? fmt::to_string(name.number())
                                                                 : std::string(name.text());
    const auto [place, added] = layer_ids_.try_emplace(text, queue_.layers.size());
    if (added) queue_.layers.push_back({.name = text});
    return place->second;
  }

  void read_entry(const Value& object) {
    const int64_t id = std::ssize(queue_.entries);
    if (id == kMaxEntries) object.refuse(fmt::format("over the limit of {} entries", kMaxEntries));
    if (const Value given = object["id"]; given && given.integer() != id)
      given.refuse(fmt::format("{} is not the entry's position, {}", given.integer(), id));

    const Value name = object["opcode"];
    const std::optional<Opcode> opcode = find_opcode(name.text());
    if (!opcode) name.refuse(fmt::format("unknown opcode '{:.100}'", name.text()));
    Entry& entry = queue_.entries.emplace_back(Entry{.opcode = *opcode});
    if (const Value layer = object["layer_id"]) entry.layer = layer_named(layer);
    FieldReader(object).required("deps_before", entry.deps);
    // The format gives these links no meaning for a run, but they must name entries.
    for (const Value& link : object["deps_after"].items()) {
      if (link.integer(0) <= last_linked_) continue;
      last_linked_ = link.integer();
      last_linker_ = id;
    }
    read_command(object, entry);
  }

  // Puts the layers in the order of the metadata, which may come before the entries or after.
  void read_metadata(const Value& metadata) {
    FieldReader io(metadata);
    describe_metadata(io, queue_);
    const Value records = metadata["roofline_layers"];
    queue_.has_roofline = bool(records);
    const std::vector<Layer> met = std::exchange(queue_.layers, {});
    layer_ids_.clear();
    for (const Value& record : records.items()) {
      FieldReader fields(record);
      for (const char* key : {"qbits_weight", "qbits_activation"}) fields.width(key, {});
      describe_layer(fields, queue_.layers[layer_named(record["id"])]);
    }
    std::vector<int32_t> moved;
    for (const Layer& layer : met) {
      const auto [place, added] = layer_ids_.try_emplace(layer.name, queue_.layers.size());
      if (added) queue_.layers.push_back(layer);
      moved.push_back(place->second);
    }
    for (Entry& entry : queue_.entries)
      if (entry.layer >= 0) entry.layer = moved[entry.layer];
  }

  // A plain store may leave out d_len, and then writes all of a head, as wide as the loads show.
  void complete_plain_stores() {
    int64_t widest = 0;
    for (const Entry& entry : queue_.entries)
      if (const auto* cache = std::get_if<CacheTransfer>(&entry.command))
        widest = std::max(widest, int64_t{cache->d_start} + cache->d_len);
    for (Entry& entry : queue_.entries) {
      auto* cache = std::get_if<CacheTransfer>(&entry.command);
      if (cache && cache->d_len == 0 && entry.opcode == Opcode::kKvStore)
        cache->d_len = (cache->head_dim ? cache->head_dim : widest) - cache->d_start;
    }
  }

  Queue queue_;
  std::unordered_map<std::string, int32_t> layer_ids_;
  int64_t last_linked_ = -1, last_linker_ = 0;
};

}  // namespace

std::string entry_label(const Queue& queue, EntryId id) {
  const Entry& entry = queue.entries[id];
  const bool named = entry.layer >= 0 && entry.layer < std::ssize(queue.layers);
  return fmt::format("entry {} ({}{})", id, info(entry.opcode).name,
                     named ? fmt::format(", layer '{}'", queue.layers[entry.layer].name) : "");
}

std::string write_queue(const Queue& queue, const std::function<void(std::string_view)>& sink) {
  Stamp stamp;
  JsonStream json([&](std::string_view piece) {
    stamp.add(piece);
    sink(piece);
  });
  json.list("cmdq", [&](const JsonStream::Add& add) {
    for (int64_t id = 0; id < std::ssize(queue.entries); ++id) add(entry_json(queue, id));
  });
  json.flush();
  Json metadata = metadata_json(queue);
  const std::string text = stamp.add(json_text(metadata)).text();
  metadata["stamp"] = text;
  json.members({{"metadata", std::move(metadata)}});
  json.finish();
  return text;
}

std::string to_json(const Queue& queue) {
  std::string text;
  write_queue(queue, [&](std::string_view piece) { text += piece; });
  return text;
}

Queue parse_queue(std::string_view json, const std::string& origin) {
  return QueueReader().read(json, origin);
}

Queue read_queue(const std::filesystem::path& path, std::string* stamp) {
  return QueueReader().read(read_file(path, kMaxQueueBytes), path.string(), stamp);
}

}  // namespace sluice::cmdq
