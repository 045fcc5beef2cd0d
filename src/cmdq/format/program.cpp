#include "cmdq/format/program.h"

#include <fstream>
#include <set>

#include "cmdq/format/fields.h"
#include "cmdq/format/stamp.h"
#include "support/error.h"
#include "support/files.h"
#include "support/log.h"
#include "support/output_folder.h"

namespace sluice::cmdq {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFolderVersion = 2;
constexpr const char* kManifest = "program.json";
constexpr const char* kHardwareFile = "hardware.json";
constexpr const char* kConstantsFile = "constants.bin";
constexpr const char* kEpilogueFile = "host.onnx";

void describe_decoder(auto& io, auto& decoder) {
  io.required("max_tokens", decoder.max_tokens);
  io.optional("batch", decoder.batch, 1);
  io.required("vocabulary", decoder.vocabulary);
  io.required("token_ids", decoder.token_ids);
  io.optional("position_ids", decoder.position_ids);
  io.optional("last_index", decoder.last_index);
  io.required("logits", decoder.logits);
}

void describe_phase(auto& io, auto& phase) {
  describe_ports(io, "inputs", phase.inputs);
  describe_ports(io, "outputs", phase.outputs);
}

Json manifest_of(const Program& program) {
  Json manifest{{"version", kFolderVersion},
                {"dram_bytes", program.dram_bytes},
                {"constant_bytes", program.constants.size()}};
  FieldWriter fields(manifest);
  fields.optional("why_no_values", program.why_no_values);
  describe_phase(fields, program.main);
  if (program.epilogue) fields.required("model_outputs", program.epilogue->outputs);
  if (program.decoder) {
    Json& decoder = manifest["decoder"] = Json::object();
    FieldWriter io(decoder);
    describe_decoder(io, *program.decoder);
    describe_phase(io, program.decoder->decode);
  }
  if (program.probe) {
    FieldWriter io(manifest["probe"] = {{"dram_bytes", program.probe->dram_bytes}});
    describe_phase(io, program.probe->phase);
  }
  return manifest;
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
  if (!names.empty()) names.insert(kManifest);
  return names;
}

// A user's own hardware.json, say, where a program is about to be written.
void set_aside(const fs::path& file) {
  fs::path kept = file;
  while (fs::exists(kept)) kept += ".orig";
  fs::rename(file, kept);
  log::warn("{} is not from a compilation, so it is now {}", file.string(), kept.string());
}

// Protobuf's field 6, which an ONNX model may end with.
std::string as_doc_string(std::string_view stamp) {
  return fmt::format("\x32{}{}", char(stamp.size()), stamp);
}

// Gives the stamps of the files, by name.
Json add_stamped_files(const Program& program, OutputFolder& output) {
  Json stamps;
  const auto add_queue = [&](const std::string& name, const Queue& queue) {
    output.add_streamed(name, [&](const Sink& sink) { stamps[name] = write_queue(queue, sink); });
  };
  add_queue("cmdq.json", program.main.queue);
  if (program.decoder) add_queue("decode.json", program.decoder->decode.queue);
  if (program.probe) add_queue("probe.json", program.probe->phase.queue);

  Json hardware = hardware_json(program.hardware);
  stamps[kHardwareFile] = Stamp().add(json_text(hardware)).text();
  hardware["stamp"] = stamps[kHardwareFile];
  output.add(kHardwareFile, json_text(hardware, 2) + "\n");

  const std::string_view image(reinterpret_cast<const char*>(program.constants.data()),
                               program.constants.size());
  const std::string stamp = Stamp().add(image).text();
  stamps[kConstantsFile] = stamp;
  output.add_streamed(kConstantsFile, [&](const Sink& sink) {
    sink(image);
    sink(stamp);
  });

  if (program.epilogue) {
    const std::string own = Stamp().add(program.epilogue->model).text();
    stamps[kEpilogueFile] = own;
    output.add(kEpilogueFile, program.epilogue->model + as_doc_string(own));
  }
  return stamps;
}

// Reads the files that a manifest speaks for. In version 1 none has a stamp.
class FolderReader {
 public:
  FolderReader(fs::path folder, Value manifest) : folder_(std::move(folder)), manifest_(manifest) {}

  Phase phase(const Value& ports, const char* name) const {
    std::string stamp;
    Phase phase{read_queue(folder_ / name, &stamp)};
    check_stamp(name, stamp);
    FieldReader io(ports);
    describe_phase(io, phase);
    return phase;
  }

  // One without a stamp is the user's own choice.
  Hardware hardware() const {
    const fs::path path = folder_ / kHardwareFile;
    Hardware hardware = load_hardware(path);
    const Document document = Document::read(path);
    if (const Value stamp = document.root()["stamp"]) check_stamp(kHardwareFile, stamp.text());
    return hardware;
  }

  std::vector<std::byte> constants() const {
    const fs::path path = folder_ / kConstantsFile;
    std::string stamp(stamp_of(kConstantsFile).size(), 0);
    const int64_t bytes = manifest_["constant_bytes"].integer(0, int64_t{1} << 56);
    std::error_code error;
    const int64_t size = fs::file_size(path, error), expected = bytes + std::ssize(stamp);
    if (error) fail("can't read {}: {}", path.string(), error.message());
    if (size != expected)
      fail("{} has {} bytes, but the program was compiled with {}", path.string(), size, expected);
    std::vector<std::byte> image(bytes);
    std::ifstream file(path, std::ios::binary);
    if (!file.read(reinterpret_cast<char*>(image.data()), bytes).read(stamp.data(), size - bytes))
      fail_with_errno<InputError>("can't read " + path.string());
    check_stamp(kConstantsFile, stamp);
    return image;
  }

  std::string epilogue() const {
    std::string model = read_file(folder_ / kEpilogueFile, std::numeric_limits<int32_t>::max());
    const std::string ending = as_doc_string(stamp_of(kEpilogueFile));
    if (!model.ends_with(ending)) refuse_mix(kEpilogueFile);
    model.resize(model.size() - ending.size());
    return model;
  }

 private:
  std::string_view stamp_of(const char* name) const {
    const Value stamp = manifest_["stamps"][name];
    return stamp ? stamp.text() : "";
  }

  void check_stamp(const char* name, std::string_view found) const {
    if (found != stamp_of(name)) refuse_mix(name);
  }

  [[noreturn]] void refuse_mix(const char* name) const {
    fail("{} mixes two programs: its {} is not from the compilation that wrote its {}",
         (folder_ / "").string(), name, kManifest);
  }

  fs::path folder_;
  Value manifest_;
};

Program read_program(const fs::path& folder, Constants constants) {
  if (std::error_code ignored; !fs::exists(folder / kManifest, ignored))
    fail("{} is not a compiled model: it has no {}", folder.string(), kManifest);
  const Document manifest = Document::read_json(folder / kManifest);
  const Value root = manifest.root();
  root["version"].refuse_newer_than(kFolderVersion);
  const FolderReader files(folder, root);
  Program program{.hardware = files.hardware(), .main = files.phase(root, "cmdq.json")};
  const FieldReader io(root);
  io.required("dram_bytes", program.dram_bytes);
  io.optional("why_no_values", program.why_no_values);
  if (const Value decoder = root["decoder"]) {
    program.decoder = Decoder{.decode = files.phase(decoder, "decode.json")};
    FieldReader fields(decoder);
    describe_decoder(fields, *program.decoder);
  }
  if (root["model_outputs"]) {
    program.epilogue = Epilogue{files.epilogue()};
    io.required("model_outputs", program.epilogue->outputs);
  }
  if (const Value probe = root["probe"]; probe && constants == Constants::kLoadWithProbe) {
    program.probe = Probe{files.phase(probe, "probe.json")};
    FieldReader(probe).required("dram_bytes", program.probe->dram_bytes);
  }
  if (constants != Constants::kSkip) program.constants = files.constants();
  return program;
}

}  // namespace

void save_program(const Program& program, const fs::path& folder,
                  const std::map<std::string, std::string>& extra) {
  OutputFolder output(folder);
  Json manifest = manifest_of(program);
  manifest["stamps"] = add_stamped_files(program, output);
  for (const auto& [name, contents] : extra) output.add(name, contents);
  manifest["files"] = output.names();
  output.add(kManifest, json_text(manifest, 1) + "\n");
  output.commit([&] {
    std::set<std::string> earlier = earlier_files(folder);
    for (const std::string& name : output.names())
      if (!earlier.contains(name) && fs::exists(folder / name)) set_aside(folder / name);
    std::erase_if(earlier,
                  [&](const std::string& name) { return !fs::is_regular_file(folder / name); });
    return earlier;
  });
}

Program load_program(const fs::path& folder, Constants constants) {
  const FolderLock lock(folder, FolderLock::Access::kRead);
  return read_program(folder, constants);
}

Program open_program(const fs::path& path, Constants constants) {
  std::error_code ignored;
  if (path.extension() == ".onnx")
    fail("{} is a model: simulate the folder that `sluice compile` makes of it", path.string());
  const fs::path queue = fs::is_directory(path, ignored) ? path / "cmdq.json" : path;
  if (queue.filename() == "cmdq.json") {
    const FolderLock lock(queue.parent_path(), FolderLock::Access::kRead);
    if (fs::exists(queue.parent_path() / kManifest, ignored))
      return read_program(queue.parent_path(), constants);
  }
  return {.hardware = edge_hardware(),
          .main = {read_queue(queue)},
          .dram_bytes = std::numeric_limits<int64_t>::max(),
          .why_no_values = fmt::format("{} is a queue alone, good for timing: values need the {} "
                                       "and constants.bin of a compiled folder",
                                       queue.string(), kManifest)};
}

}  // namespace sluice::cmdq
