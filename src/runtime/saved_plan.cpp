#include "runtime/saved_plan.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "graph/cpu_calls.h"
#include "support/error.h"
#include "support/rounding.h"

namespace sluice::runtime {
namespace {

using graph::Size;

constexpr size_t kWeightAlignment = 64;
constexpr std::array<std::string_view, 4> kActivationNames = {"none", "relu", "gelu", "gelu_tanh"};

uint64_t mixed(uint64_t state, uint64_t word) {
  return std::rotl(state ^ word, 29) * 0x9e3779b97f4a7c15;
}

std::string_view text_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()), tensor.nbytes()};
}

Json atom_to_json(const Size::Atom& atom) {
  using Kind = Size::Atom::Kind;
  if (atom.kind == Kind::kSymbol) return Json::array({"symbol", atom.symbol});
  const char* name = atom.kind == Kind::kMin   ? "min"
                     : atom.kind == Kind::kMax ? "max"
                                               : "floor_div";
  return Json::array({name, size_to_json(atom.left), size_to_json(atom.right)});
}

Json layout_to_json(const loop::FixedLayout& layout) {
  return {{"dtype", name_of(layout.dtype)},
          {"sizes", shape_to_json(layout.sizes)},
          {"strides", shape_to_json(layout.strides)},
          {"offset", size_to_json(layout.offset)}};
}

loop::FixedLayout layout_from_json(const Json& json) {
  return {dtype_from_json(json.at("dtype")), shape_from_json(json.at("sizes")),
          shape_from_json(json.at("strides")), size_from_json(json.at("offset"))};
}

Json views_to_json(const std::vector<loop::BufferView>& views) {
  Json json = Json::array();
  for (const auto& [buffer, layout] : views)
    json.push_back({{"buffer", buffer->id}, {"layout", layout_to_json(layout)}});
  return json;
}

std::vector<loop::BufferView> views_from_json(const Json& json, const loop::Program& program) {
  std::vector<loop::BufferView> views;
  for (const Json& view : json)
    views.push_back(
        {program.buffers.at(view.at("buffer")).get(), layout_from_json(view.at("layout"))});
  return views;
}

template <class Buffers>
Json ids_of(const Buffers& buffers) {
  Json json = Json::array();
  for (const loop::Buffer* buffer : buffers) json.push_back(buffer->id);
  return json;
}

std::vector<const loop::Buffer*> buffers_from_json(const Json& json, const loop::Program& program) {
  std::vector<const loop::Buffer*> buffers;
  for (const Json& id : json) buffers.push_back(program.buffers.at(id).get());
  return buffers;
}

bool is_cpu_call(std::string_view name) {
  return name == graph::kPackedMatmul || name == graph::kRequantizedConv;
}

Json call_to_json(const loop::ExternCall& call) {
  const auto* window = std::get_if<graph::Window>(&call.attributes);
  const auto* callee = std::get_if<graph::Callee>(&call.attributes);
  if (!window && !(callee && is_cpu_call(callee->name)) && call.op != graph::Op::kMatMul)
    fail<UnsupportedError>("{} needs PyTorch", call.name());
  Json json = {{"call", callee ? std::string_view(callee->name) : info(call.op).name},
               {"residual", call.epilogue.has_residual},
               {"activation", kActivationNames[static_cast<int>(call.epilogue.activation)]},
               {"operands", views_to_json(call.operands)},
               {"results", ids_of(call.results)}};
  if (callee) json["sizes"] = shape_to_json(callee->sizes);
  if (window) {
    json["window"] = {{"kernel", window->kernel},       {"strides", window->strides},
                      {"dilations", window->dilations}, {"pad_before", window->pad_before},
                      {"pad_after", window->pad_after}, {"groups", window->groups}};
  }
  return json;
}

loop::ExternCall call_from_json(const Json& json, const loop::Program& program) {
  const auto activation =
      std::ranges::find(kActivationNames, json.at("activation").get<std::string>());
  const std::string name = json.at("call");
  const std::optional<graph::Op> op = is_cpu_call(name) ? graph::Op::kCall : graph::parse_op(name);
  if (!op || activation == kActivationNames.end()) fail("it has an unknown library call");
  loop::ExternCall call{
      *op,
      graph::None{},
      {json.at("residual"), static_cast<loop::Activation>(activation - kActivationNames.begin())},
      views_from_json(json.at("operands"), program),
      buffers_from_json(json.at("results"), program)};
  if (op == graph::Op::kCall) {
    call.attributes = graph::Callee{.name = name,
                                    .kind = graph::Callee::Kind::kLibrary,
                                    .sizes = shape_from_json(json.value("sizes", Json::array()))};
  }
  if (!json.contains("window")) return call;
  const Json& window = json.at("window");
  const auto list = [&](const char* key) { return window.at(key).get<Ints>(); };
  call.attributes = graph::Window{list("kernel"),     list("strides"),   list("dilations"),
                                  list("pad_before"), list("pad_after"), window.at("groups")};
  return call;
}

Json launch_to_json(size_t number, const KernelCode& code, const KernelFacts& facts) {
  return {{"kernel", number},
          {"buffers", ids_of(code.buffers)},
          {"sizes", shape_to_json(code.sizes)},
          {"tasks", size_to_json(code.tasks)},
          {"flops", size_to_json(facts.work.flops)},
          {"bytes", size_to_json(facts.work.bytes)},
          {"row", size_to_json(facts.row)},
          {"indexed_extents", shape_to_json(facts.indexed_extents)},
          {"indexing_nodes", facts.indexing_nodes},
          {"stored", facts.stored}};
}

}  // namespace

void Checksum::absorb(std::string_view block) {
  Lanes words;
  std::memcpy(words.data(), block.data(), sizeof words);
  for (size_t i = 0; i < lanes_.size(); ++i) lanes_[i] = mixed(lanes_[i], words[i]);
}

void Checksum::add(std::string_view bytes) {
  size_ += bytes.size();
  if (!rest_.empty()) {
    const size_t taken = std::min(bytes.size(), sizeof(Lanes) - rest_.size());
    rest_ += bytes.substr(0, taken);
    bytes.remove_prefix(taken);
    if (rest_.size() < sizeof(Lanes)) return;
    absorb(rest_);
  }
  Checksum local{*this};  // Its lanes can't alias the bytes, so they stay in registers.
  for (; bytes.size() >= sizeof(Lanes); bytes.remove_prefix(sizeof(Lanes))) {
    __builtin_prefetch(bytes.data() + 4096, 0, 2);  // The processor's own stops at each page's end.
    local.absorb(bytes);
  }
  lanes_ = local.lanes_;
  rest_ = bytes;
}

std::string Checksum::text() const {
  uint64_t total = size_;
  for (const uint64_t lane : lanes_) total = mixed(total, lane);
  for (const char byte : rest_) total = mixed(total, static_cast<uint8_t>(byte));
  return fmt::format("{:016x}", total);
}

std::string checksum_of(std::string_view bytes) {
  Checksum checksum;
  checksum.add(bytes);
  return checksum.text();
}

// A number, or a list that starts with an operator.
Json size_to_json(const Size& size) {
  if (size.is_constant()) return size.value();
  Json sum = Json::array({"+", size.offset()});
  for (const auto& [coefficient, factors] : size.terms()) {
    Json product = Json::array({"*", coefficient});
    for (const Size::Atom& atom : factors) product.push_back(atom_to_json(atom));
    sum.push_back(std::move(product));
  }
  return sum;
}

Size size_from_json(const Json& json) {
  if (json.is_number()) return json.get<int64_t>();
  const std::string op = json.at(0);
  if (op == "symbol") return Size::symbol(json.at(1));
  Size size = size_from_json(json.at(1));
  for (size_t i = 2; i < json.size(); ++i) {
    const Size next = size_from_json(json[i]);
    size = op == "+"     ? size + next
           : op == "*"   ? size * next
           : op == "min" ? min(size, next)
           : op == "max" ? max(size, next)
                         : floor_div(size, next);
  }
  return size;
}

Json shape_to_json(const graph::Shape& shape) {
  Json json = Json::array();
  for (const Size& size : shape) json.push_back(size_to_json(size));
  return json;
}

graph::Shape shape_from_json(const Json& json) {
  graph::Shape shape;
  for (const Json& size : json) shape.push_back(size_from_json(size));
  return shape;
}

DType dtype_from_json(const Json& json) {
  const std::optional<DType> dtype = parse_dtype(json.get<std::string>());
  if (!dtype) fail("it has the unknown dtype {}", json.dump());
  return *dtype;
}

Json PlanWriter::add(const loop::Schedule& schedule) {
  const loop::Program& program = *schedule.program;
  const loop::ExprPool::Scope scope(schedule.program->pool);
  std::set<const loop::Buffer*> used(program.inputs.begin(), program.inputs.end());
  for (const loop::BufferView& output : program.outputs) used.insert(output.buffer);

  Json steps = Json::array();
  for (const loop::Step& step : schedule.steps) {
    if (const auto* call = std::get_if<const loop::ExternCall*>(&step)) {
      steps.push_back(call_to_json(**call));
      for (const loop::BufferView& operand : (*call)->operands) used.insert(operand.buffer);
      used.insert((*call)->results.begin(), (*call)->results.end());
      continue;
    }
    // No kernel with wider indices can be built later.
    const auto& kernel = std::get<loop::Kernel>(step);
    const bool wide = !program.hints.empty() || !fits_32_bits(kernel, {});
    KernelCode code = device_.generate(kernel, program.hints, wide);
    code.candidates.clear();
    const auto [number, is_new] = kernel_numbers_.emplace(code.name, kernels_.size());
    steps.push_back(launch_to_json(number->second, code, facts_of(kernel)));
    used.insert(code.buffers.begin(), code.buffers.end());
    if (is_new) kernels_.push_back(std::move(code));
  }
  for (const loop::Buffer* buffer : std::set(used)) used.insert(buffer->storage);

  Json buffers = Json::array();
  for (const auto& buffer : program.buffers) {
    Json& entry = buffers.emplace_back();
    if (!used.contains(buffer.get())) continue;
    entry = {{"layout", layout_to_json(buffer->layout)}, {"storage", buffer->storage->id}};
    if (buffer->constant) entry["constant"] = add(*buffer->constant);
  }
  return {{"hints", program.hints},
          {"buffers", std::move(buffers)},
          {"inputs", ids_of(program.inputs)},
          {"outputs", views_to_json(program.outputs)},
          {"steps", std::move(steps)}};
}

Json PlanWriter::add(const Tensor& tensor) {
  const auto described = [&](size_t offset) -> Json {
    return {{"dtype", name_of(tensor.dtype())}, {"shape", tensor.shape()}, {"offset", offset}};
  };
  const std::string checksum = checksum_of(text_of(tensor));
  for (auto [same, end] = weights_by_checksum_.equal_range(checksum); same != end; ++same) {
    const auto& [offset, stored] = weights_[same->second];
    if (text_of(stored) == text_of(tensor)) return described(offset);
  }
  const size_t offset = round_up(weight_bytes_, kWeightAlignment);
  weights_by_checksum_.emplace(checksum, weights_.size());
  weights_.emplace_back(offset, tensor);
  weight_bytes_ = offset + tensor.nbytes();
  return described(offset);
}

void PlanWriter::write_weights(const Sink& sink) const {
  size_t written = 0;
  for (const auto& [offset, tensor] : weights_) {
    sink(std::string(offset - written, '\0'));
    sink(text_of(tensor));
    written = offset + tensor.nbytes();
  }
}

Json PlanWriter::kernel_list() const {
  Json list = Json::array();
  for (const KernelCode& code : kernels_) {
    list.push_back({{"name", code.name},
                    {"threads", code.threads},
                    {"cluster", code.cluster},
                    {"serial", code.serial},
                    {"shared_bytes", code.shared_bytes}});
  }
  return list;
}

std::string PlanWriter::compile_kernels() const { return device_.export_kernels(kernels_); }

PlanReader::PlanReader(Device& device, const Json& kernel_list,
                       const std::filesystem::path& kernels, std::shared_ptr<MappedFile> weights)
    : weights_(std::move(weights)) {
  for (const Json& json : kernel_list) {
    kernels_.push_back({.name = json.at("name"),
                        .tasks = Size::symbol(0),  // Each launch has its own.
                        .threads = json.at("threads"),
                        .cluster = json.at("cluster"),
                        .serial = json.at("serial"),
                        .shared_bytes = json.value("shared_bytes", 0)});
  }
  functions_ = device.import_kernels(kernels_, kernels);
}

SavedPlan PlanReader::plan(const Json& json) const {
  SavedPlan saved{{.program = std::make_shared<loop::Program>()}};
  loop::Program& program = *saved.schedule.program;
  program.hints = json.at("hints").get<Ints>();
  for (const Json& entry : json.at("buffers")) {
    auto& buffer = program.add_buffer<loop::InputBuffer>({});
    if (entry.is_null()) continue;
    buffer.layout = layout_from_json(entry.at("layout"));
    if (entry.contains("constant")) buffer.constant = tensor(entry.at("constant"));
  }
  for (const auto& buffer : program.buffers) {
    const Json& entry = json.at("buffers")[buffer->id];
    if (!entry.is_null()) buffer->storage = program.buffers.at(entry.at("storage")).get();
  }
  for (const loop::Buffer* input : buffers_from_json(json.at("inputs"), program))
    program.inputs.push_back(static_cast<const loop::InputBuffer*>(input));
  program.outputs = views_from_json(json.at("outputs"), program);

  std::vector<loop::Step>& steps = saved.schedule.steps;
  for (const Json& step : json.at("steps")) {
    if (step.contains("call")) {
      steps.emplace_back(&program.calls.emplace_back(call_from_json(step, program)));
      continue;
    }
    Plan::BuiltKernel& built = saved.kernels[std::ssize(steps)];
    built = {kernels_.at(step.at("kernel")), functions_.at(step.at("kernel"))};
    built.code.buffers = buffers_from_json(step.at("buffers"), program);
    built.code.sizes = shape_from_json(step.at("sizes"));
    built.code.tasks = size_from_json(step.at("tasks"));
    built.facts = {{size_from_json(step.at("flops")), size_from_json(step.at("bytes"))},
                   size_from_json(step.at("row")),
                   shape_from_json(step.at("indexed_extents")),
                   step.at("indexing_nodes").get<std::set<std::string>>(),
                   step.at("stored").get<std::vector<int>>()};
    steps.emplace_back(loop::Kernel());
  }
  return saved;
}

Tensor PlanReader::tensor(const Json& json) const {
  const DType dtype = dtype_from_json(json.at("dtype"));
  const auto shape = json.at("shape").get<Ints>();
  const size_t offset = json.at("offset");
  const std::string_view all = weights_->contents();
  if (offset > all.size() || checked_numel(shape) * size_of(dtype) > all.size() - offset)
    fail("a weight lies past the end of its file");
  return Tensor::view(dtype, shape, all.data() + offset, weights_);
}

}  // namespace sluice::runtime
