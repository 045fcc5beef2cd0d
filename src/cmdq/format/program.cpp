#include "cmdq/format/program.h"

#include <fstream>
#include <set>

#include "cmdq/format/fields.h"
#include "sluice/tensor.h"
#include "support/error.h"
#include "support/files.h"
#include "support/log.h"

namespace sluice::cmdq {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFolderVersion = 1;
constexpr const char* kManifest = "program.json";

void describe_port(auto& io, auto& port) {
  static const OperandKeys keys("dram");
  io.required("name", port.name);
  io.required("dtype", port.dtype);
  io.required("shape", port.shape);
  describe_operand(io, keys, port.data, Type::kFloat32);
}

void describe_decoder(auto& io, auto& decoder) {
  io.required("max_tokens", decoder.max_tokens);
  io.required("vocabulary", decoder.vocabulary);
  io.required("token_ids", decoder.token_ids);
  io.optional("position_ids", decoder.position_ids);
  io.optional("last_index", decoder.last_index);
  io.required("logits", decoder.logits);
}

void write_ports(JsonWriter& json, const Phase& phase) {
  FieldWriter io(json);
  for (const auto& [key, ports] :
       {std::pair("inputs", &phase.inputs), {"outputs", &phase.outputs}}) {
    json.line().key(key).array([&, ports = ports] {
      for (const Port& port : *ports) json.line().object([&] { describe_port(io, port); });
    });
  }
}

std::vector<Port> read_ports(const Value& list) {
  std::vector<Port> ports;
  for (const Value& item : list.items()) {
    FieldReader io(item);
    describe_port(io, ports.emplace_back());
  }
  return ports;
}

Phase read_phase(const Value& ports, const fs::path& queue) {
  return {read_queue(queue), read_ports(ports["inputs"]), read_ports(ports["outputs"])};
}

void write_manifest(JsonWriter& json, const Program& program, const std::set<std::string>& files) {
  FieldWriter io(json);
  json.field("version", kFolderVersion).field("files", files);
  json.field("dram_bytes", program.dram_bytes).field("constant_bytes", program.constants.size());
  io.optional("why_no_values", program.why_no_values);
  write_ports(json, program.main);
  if (!program.decoder) return;
  json.line().key("decoder").object([&] {
    describe_decoder(io, *program.decoder);
    write_ports(json, program.decoder->decode);
  });
}

// What an earlier compilation wrote here, so that none of it outlives that program.
std::set<std::string> earlier_files(const fs::path& folder) {
  std::set<std::string> names;
  try {
    const Document manifest = Document::read_json(folder / kManifest);
    for (const Value& name : manifest.root()["files"].items())
      if (name.text().find('/') == std::string_view::npos) names.emplace(name.text());
  } catch (const InputError&) {
    return {};
  }
  return names;
}

// A user's own hardware.json, say, where a program is about to be written.
void set_aside(const fs::path& file) {
  fs::path kept = file;
  while (fs::exists(kept)) kept += ".orig";
  fs::rename(file, kept);
  log::warn("{} is not from a compilation, so it is now {}", file.string(), kept.string());
}

std::set<std::string> write_files(const Program& program, const fs::path& folder,
                                  const std::map<std::string, std::string>& extra) {
  std::set<std::string> names;
  const auto add = [&](const std::string& name) { return folder / *names.insert(name).first; };
  const auto add_queue = [&](const std::string& name, const Queue& queue) {
    stream_file_atomically(add(name), [&](const Sink& sink) { write_queue(queue, sink); });
  };
  add_queue("cmdq.json", program.main.queue);
  if (program.decoder) add_queue("decode.json", program.decoder->decode.queue);
  write_file_atomically(add("hardware.json"), to_json(program.hardware));
  write_file_atomically(
      add("constants.bin"),
      {reinterpret_cast<const char*>(program.constants.data()), program.constants.size()});
  for (const auto& [name, contents] : extra) write_file_atomically(add(name), contents);
  write_file_atomically(folder / kManifest, json_text([&](JsonWriter& json) {
                          json.object([&] { write_manifest(json, program, names); });
                        }));
  return names;
}

std::vector<std::byte> read_constants(const fs::path& path, int64_t expected) {
  std::error_code error;
  const int64_t size = fs::file_size(path, error);
  if (error) fail("can't read {}: {}", path.string(), error.message());
  if (size != expected)
    fail("{} has {} bytes, but the program was compiled with {}", path.string(), size, expected);
  std::vector<std::byte> constants(size);
  if (!std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(constants.data()), size))
    fail_with_errno<InputError>("can't read " + path.string());
  return constants;
}

}  // namespace

Dims layout_of(const Port& port) {
  if (!port.data.strides.empty()) return Dims(port.shape);
  return {checked_numel(port.shape)};
}

void save_program(const Program& program, const fs::path& folder,
                  const std::map<std::string, std::string>& extra) {
  make_folder(folder);
  const fs::path draft = draft_path(folder);
  make_folder(draft);
  std::error_code ignored;
  try {
    const std::set<std::string> names = write_files(program, draft, extra);
    for (const std::string& name : names)
      if (fs::is_directory(folder / name))
        fail("can't write {}: it is a folder", (folder / name).string());
    // Without its manifest a folder is refused, so nobody can load a mix of two programs.
    const std::set<std::string> earlier = earlier_files(folder);
    for (const std::string& name : names)
      if (!earlier.contains(name) && fs::exists(folder / name)) set_aside(folder / name);
    fs::remove(folder / kManifest);
    for (const std::string& name : earlier)
      if (!names.contains(name) && fs::is_regular_file(folder / name)) fs::remove(folder / name);
    for (const std::string& name : names) fs::rename(draft / name, folder / name);
    fs::rename(draft / kManifest, folder / kManifest);
  } catch (...) {
    fs::remove_all(draft, ignored);
    throw;
  }
  fs::remove(draft, ignored);
}

Program load_program(const fs::path& folder, Constants constants) {
  if (std::error_code ignored; !fs::exists(folder / kManifest, ignored))
    fail("{} is not a compiled model: it has no {}", folder.string(), kManifest);
  const Document manifest = Document::read_json(folder / kManifest);
  const Value root = manifest.root();
  root["version"].refuse_newer_than(kFolderVersion);
  Program program{.hardware = load_hardware(folder / "hardware.json"),
                  .main = read_phase(root, folder / "cmdq.json")};
  const FieldReader io(root);
  io.required("dram_bytes", program.dram_bytes);
  io.optional("why_no_values", program.why_no_values);
  if (const Value decoder = root["decoder"]) {
    program.decoder = Decoder{.decode = read_phase(decoder, folder / "decode.json")};
    FieldReader fields(decoder);
    describe_decoder(fields, *program.decoder);
  }
  if (constants == Constants::kLoad)
    program.constants = read_constants(folder / "constants.bin", root["constant_bytes"].integer(0));
  return program;
}

Program open_program(const fs::path& path, Constants constants) {
  std::error_code ignored;
  if (path.extension() == ".onnx")
    fail("{} is a model: simulate the folder that `sluice compile` makes of it", path.string());
  const fs::path queue = fs::is_directory(path, ignored) ? path / "cmdq.json" : path;
  if (queue.filename() == "cmdq.json" && fs::exists(queue.parent_path() / kManifest, ignored))
    return load_program(queue.parent_path(), constants);
  return {.hardware = edge_hardware(),
          .main = {read_queue(queue)},
          .dram_bytes = std::numeric_limits<int64_t>::max(),
          .why_no_values = fmt::format("{} is a queue alone, good for timing: values need the {} "
                                       "and constants.bin of a compiled folder",
                                       queue.string(), kManifest)};
}

}  // namespace sluice::cmdq
