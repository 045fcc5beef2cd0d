#include "pipeline/compiled_folder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "onnx/errors.h"
#include "runtime/saved_plan.h"
#include "support/document.h"
#include "support/output_folder.h"

namespace sluice::onnx {
namespace {

namespace fs = std::filesystem;
using runtime::checksum_of;
using runtime::shape_from_json;
using runtime::shape_to_json;

constexpr int kFolderVersion = 1;
constexpr auto kFolderFormat = "sluice-compiled-model";
constexpr auto kManifestFile = "manifest.json", kPlanFile = "plan.json";
constexpr auto kWeightsFile = "weights.bin", kKernelsPrefix = "kernels-";

std::string_view target_of(const Engine& engine) {
  return engine.environment().device->target().is_gpu ? "cuda" : "cpu";
}

Json ports_to_json(const std::vector<Port>& ports) {
  Json list = Json::array();
  for (const Port& port : ports) {
    Json shape = port.shape ? Json::array() : Json();
    for (const Dim& dim : port.shape.value_or(std::vector<Dim>()))
      shape.push_back(dim.value ? Json(*dim.value) : Json(dim.name));
    list.push_back({{"name", port.name}, {"dtype", name_of(port.dtype)}, {"shape", shape}});
  }
  return list;
}

std::vector<Port> ports_from_json(const Json& list) {
  std::vector<Port> ports;
  for (const Json& json : list) {
    Port& port =
        ports.emplace_back(Port{json.at("name"), runtime::dtype_from_json(json.at("dtype"))});
    if (json.at("shape").is_null()) continue;
    port.shape.emplace();
    for (const Json& dim : json.at("shape"))
      port.shape->push_back(dim.is_string() ? Dim{.name = dim} : Dim{.value = dim.get<int64_t>()});
  }
  return ports;
}

Json host_call_to_json(const HostCall& call) {
  Json stacked = Json::array(), sizes = Json::array();
  for (const auto& [dtype, shape] : call.stacked)
    stacked.push_back({{"dtype", name_of(dtype)}, {"shape", shape_to_json(shape)}});
  for (const DataSize& size : call.sizes) {
    sizes.push_back({{"key", size.key},
                     {"symbol", size.symbol},
                     {"assumed", runtime::size_to_json(size.assumed)}});
  }
  return {{"op", call.op},
          {"node", call.node},
          {"numbers", shape_to_json(call.numbers)},
          {"operands", call.operands},
          {"results", call.results},
          {"stacked", stacked},
          {"sizes", sizes},
          {"partner", call.partner}};
}

HostCall host_call_from_json(const Json& json) {
  HostCall call{.op = json.at("op"),
                .node = json.at("node"),
                .numbers = shape_from_json(json.at("numbers")),
                .operands = json.at("operands").get<Slots>(),
                .results = json.at("results").get<Slots>(),
                .partner = json.at("partner")};
  for (const Json& type : json.at("stacked"))
    call.stacked.push_back(
        {runtime::dtype_from_json(type.at("dtype")), shape_from_json(type.at("shape"))});
  for (const Json& size : json.at("sizes"))
    call.sizes.push_back(
        {size.at("key"), size.at("symbol"), runtime::size_from_json(size.at("assumed"))});
  return call;
}

Json variant_to_json(const Variant& variant, const Engine& engine, runtime::PlanWriter& writer) {
  Json constants = Json::object(), inputs = Json::array(), steps = Json::array();
  for (const auto& [name, value] : variant.constants) constants[name] = writer.add(value);
  for (const auto& [name, shape] : variant.inputs)
    inputs.push_back({{"name", name}, {"shape", shape_to_json(shape)}});
  for (const Step& step : variant.staged.steps) {
    const graph::Graph& graph = variant.stages[steps.size()].graph;
    steps.push_back({{"conditions", shape_to_json(step.conditions)},
                     {"inputs", step.inputs},
                     {"outputs", step.outputs},
                     {"plan", step.outputs.empty() ? Json() : writer.add(engine.schedule(graph))},
                     {"host", host_call_to_json(step.call)}});
  }
  return {{"constants", constants},
          {"inputs", inputs},
          {"slots", variant.staged.slot_count},
          {"symbols", variant.staged.symbol_count},
          {"steps", std::move(steps)}};
}

std::shared_ptr<Variant> variant_from_json(const Json& json, const Engine& engine,
                                           const runtime::PlanReader& reader) {
  auto variant = std::make_shared<Variant>();
  for (const auto& entry : json.at("constants").items())
    variant->constants[entry.key()] = reader.tensor(entry.value());
  for (const Json& input : json.at("inputs"))
    variant->inputs.emplace_back(input.at("name"), shape_from_json(input.at("shape")));
  variant->staged = {.slot_count = json.at("slots"), .symbol_count = json.at("symbols")};
  for (const Json& step : json.at("steps")) {
    variant->staged.steps.push_back(
        {shape_from_json(step.at("conditions")), step.at("inputs").get<Slots>(),
         step.at("outputs").get<Slots>(), host_call_from_json(step.at("host"))});
    Stage& stage = variant->stages.emplace_back();
    if (step.at("plan").is_null()) continue;
    runtime::SavedPlan plan = reader.plan(step.at("plan"));
    if (!plan.schedule.program->calls.empty() && !engine.environment().library)
      fail<UnsupportedError>("it needs oneDNN, which this build of Sluice lacks");
    stage.executable = std::make_unique<runtime::Executable>(std::move(plan), engine.environment());
  }
  return variant;
}

Json file_entry(const std::string& name, size_t bytes, const std::string& checksum) {
  return {{"name", name}, {"bytes", bytes}, {"checksum", checksum}};
}

std::shared_ptr<MappedFile> open_checked(const fs::path& folder, sluice::Value entry) {
  const std::string name(entry["name"].text());
  if (name.find('/') != name.npos) entry["name"].refuse("it is not in the folder");
  auto file = std::make_shared<MappedFile>(folder / name);
  const int64_t bytes = entry["bytes"].integer();
  if (std::ssize(file->contents()) != bytes)
    fail("{} is damaged: it has {} bytes, not {}", name, file->contents().size(), bytes);
  if (checksum_of(file->contents()) != entry["checksum"].text())
    fail("{} is damaged: its checksum is wrong", name);
  return file;
}

std::unique_ptr<Engine> open_engine(sluice::Value manifest, const std::string& device) {
  const std::string target(manifest["target"].text());
  if (target != "cpu" && target != "cuda") manifest["target"].refuse("expected cpu or cuda");
  if (!device.empty() && !device.starts_with(target))
    fail("it was compiled for {}, so it can't run on {}", target, device);
  auto engine = std::make_unique<Engine>(device.empty() ? target : device);
  const std::vector<std::string> present = engine->environment().device->features();
  std::vector<std::string_view> missing;
  for (const sluice::Value feature : manifest["features"].items()) {
    if (std::ranges::count(present, feature.text()) == 0) missing.push_back(feature.text());
  }
  if (!missing.empty()) {
    fail("it was compiled for another processor: this one lacks {}; compile it on one like this",
         fmt::join(missing, ", "));
  }
  return engine;
}

}  // namespace

void write_compiled_folder(const fs::path& folder, const Model& model, const Variants& variants,
                           const Engine& engine) {
  OutputFolder output(folder);
  const runtime::Device& device = *engine.environment().device;
  runtime::PlanWriter writer(device);
  Json plan = {{"inputs", ports_to_json(model.inputs)},
               {"outputs", model.body.outputs},
               {"variants", Json::array()}};
  for (const auto& variant : variants)
    plan["variants"].push_back(variant_to_json(*variant, engine, writer));
  plan["kernels"] = writer.kernel_list();

  const auto add = [&](const std::string& name, const std::string& contents) {
    output.add(name, contents);
    return file_entry(name, contents.size(), checksum_of(contents));
  };
  // A process that has loaded a library goes by its name, so each one needs its own.
  const std::string kernels = writer.compile_kernels();
  Json files = {{"plan", add(kPlanFile, json_text(plan))},
                {"kernels", add(kKernelsPrefix + checksum_of(kernels) + ".bin", kernels)}};
  runtime::Checksum weights;
  output.add_streamed(kWeightsFile, [&](const Sink& sink) {
    writer.write_weights([&](std::string_view bytes) {
      weights.add(bytes);
      sink(bytes);
    });
  });
  files["weights"] = file_entry(kWeightsFile, weights.size(), weights.text());
  const Json manifest = {{"format", kFolderFormat},
                         {"version", kFolderVersion},
                         {"target", target_of(engine)},
                         {"features", device.features()},
                         {"files", files}};
  output.add(kManifestFile, json_text(manifest, 2) + "\n");
  output.commit([&] {
    std::set<std::string> stale;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      const std::string current = files["kernels"]["name"];
      if (name.starts_with(kKernelsPrefix) && name.ends_with(".bin") &&
          name.size() == current.size() && name != current)
        stale.insert(name);
    }
    return stale;
  });
}

CompiledModel read_compiled_folder(const fs::path& folder, const std::string& device) try {
  const FolderLock lock(folder, FolderLock::Access::kRead);
  if (!fs::exists(folder / kManifestFile)) {
    if (fs::exists(folder / "cmdq.json")) fail("it was compiled for an NPU: use `sluice simulate`");
    fail("it is a folder with no {}, so it is no compiled model", kManifestFile);
  }
  const Document document = Document::read_json(folder / kManifestFile);
  const sluice::Value manifest = document.root();
  if (manifest["format"].text() != kFolderFormat) manifest["format"].refuse("not a compiled model");
  manifest["version"].refuse_newer_than(kFolderVersion);

  CompiledModel compiled{.engine = open_engine(manifest, device)};
  const sluice::Value files = manifest["files"];
  const Json plan = Json::parse(open_checked(folder, files["plan"])->contents());
  open_checked(folder, files["kernels"]);
  const runtime::PlanReader reader(*compiled.engine->environment().device, plan.at("kernels"),
                                   absolute(folder / files["kernels"]["name"].text()),
                                   open_checked(folder, files["weights"]));
  compiled.model.inputs = ports_from_json(plan.at("inputs"));
  compiled.model.body.outputs = plan.at("outputs").get<std::vector<std::string>>();
  for (const Json& variant : plan.at("variants"))
    compiled.variants.push_back(variant_from_json(variant, *compiled.engine, reader));
  return compiled;
} catch (const InputError&) {
  rethrow_within("can't load " + folder.string());
} catch (const Json::exception& error) {
  fail("can't load {}: {} is damaged: {}", folder.string(), kPlanFile, error.what());
} catch (const fs::filesystem_error& error) {
  fail("can't load {}: {}", folder.string(), error.code().message());
}

}  // namespace sluice::onnx
