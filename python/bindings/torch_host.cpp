#include "torch_host.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <bit>

#include "casters.h"
#include "cpu/huge_pages.h"
#include "loop/program.h"

namespace sluice::python {
namespace {

using graph::Op;
using runtime::Memory;
using runtime::Stream;
using runtime::TensorSpec;

constexpr size_t kDTypeCount = static_cast<size_t>(DType::kFloat64) + 1;

// Shares something that holds Python objects with code that has no GIL.
template <class T>
std::shared_ptr<T> share_with_runtime(T value) {
  return {new T(std::move(value)), [](T* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

// A call makes one for each weight, so it has no second allocation, as share_with_runtime would.
struct HeldTensor {
  HeldTensor(nb::object held, char* start) : tensor(std::move(held)), data(start) {}
  ~HeldTensor() {
    const nb::gil_scoped_acquire gil;
    tensor.reset();
    typed.clear();
  }

  nb::object tensor;
  char* data = nullptr;
  // For bytes, such as the arena: the tensor as each other dtype, once that is needed.
  std::vector<nb::object> typed;
};

nb::object as_tuple(const runtime::Ints& values) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(values)));
  for (size_t i = 0; i < values.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, PyLong_FromLongLong(values[i]));
  }
  return tuple;
}

// The parts of the glue that each run calls.
struct TorchCalls {
  explicit TorchCalls(nb::object object)
      : glue(std::move(object)), empty(glue.attr("empty")), reinterpret(glue.attr("reinterpret")) {
    for (size_t i = 0; i < kDTypeCount; ++i) dtypes[i] = glue.attr("dtypes")[nb::cast(DType(i))];
  }

  nb::handle dtype(DType type) const { return dtypes[static_cast<size_t>(type)]; }
  nb::object describe(const TensorSpec& spec) const {
    return nb::make_tuple(as_tuple(spec.sizes), as_tuple(spec.strides), dtype(spec.dtype));
  }

  nb::object view(const Memory& memory, const TensorSpec& spec) const {
    HeldTensor& held = *static_cast<HeldTensor*>(memory.owner.get());
    nb::handle base = held.tensor;
    if (!held.typed.empty()) {
      nb::object& typed = held.typed[static_cast<size_t>(spec.dtype)];
      if (!typed.is_valid()) typed = held.tensor.attr("view")(dtype(spec.dtype));
      base = typed;
    }
    const int64_t offset = (static_cast<char*>(memory.data) - held.data) / size_of(spec.dtype);
    return reinterpret(base, as_tuple(spec.sizes), as_tuple(spec.strides), offset);
  }

  nb::object glue, empty, reinterpret;
  std::array<nb::object, kDTypeCount> dtypes;
};

class TorchHost : public runtime::Host {
 public:
  TorchHost(nb::object glue, bool is_gpu)
      : torch_(share_with_runtime(TorchCalls(std::move(glue)))), is_gpu_(is_gpu) {}

  Memory allocate(const TensorSpec& spec, Stream) override {
    const nb::gil_scoped_acquire gil;
    Memory memory = memory_of(
        torch_->empty(as_tuple(spec.sizes), as_tuple(spec.strides), torch_->dtype(spec.dtype)));
    if (!is_gpu_) cpu::prefer_huge_pages(memory.data, spec.span_bytes());
    if (spec.dtype == DType::kUInt8) {
      static_cast<HeldTensor*>(memory.owner.get())->typed.resize(kDTypeCount);
    }
    return memory;
  }

  Memory view(Memory memory, const TensorSpec& spec) override {
    const nb::gil_scoped_acquire gil;
    return memory_of(torch_->view(memory, spec));
  }

  // Only then, since beside a busy thread it takes 5 ms to get the GIL back.
  void unlocked(const std::function<void()>& work) override {
    const nb::gil_scoped_release released;
    work();
  }

  std::shared_ptr<void> isolate(Stream stream, Stream capturing,
                                const std::function<void()>& work) override {
    const nb::gil_scoped_acquire gil;
    const std::function<void()> without_gil = [&] { unlocked(work); };
    torch_->glue.attr("isolate")(std::bit_cast<uintptr_t>(stream),
                                 std::bit_cast<uintptr_t>(capturing), without_gil);
    return nullptr;
  }

 private:
  std::shared_ptr<TorchCalls> torch_;
  bool is_gpu_;
};

nb::dict attributes_of(const runtime::Call& call) {
  nb::dict attributes;
  attributes["slice_seconds"] = call.slice_seconds;
  if (call.op == Op::kMatMul) {
    constexpr const char* kActivations[] = {"", "relu", "gelu", "gelu_tanh"};
    attributes["activation"] = kActivations[static_cast<int>(call.epilogue.activation)];
  } else if (const auto* window = std::get_if<graph::Window>(&call.attributes)) {
    attributes["strides"] = window->strides;
    attributes["dilations"] = window->dilations;
    attributes["pad_before"] = window->pad_before;
    attributes["pad_after"] = window->pad_after;
    attributes["groups"] = window->groups;
  } else if (const auto* attending = std::get_if<graph::Attending>(&call.attributes)) {
    attributes["scale"] = attending->scale;
    attributes["causal"] = attending->causal;
  } else if (const auto* callee = std::get_if<graph::Callee>(&call.attributes)) {
    attributes["id"] = callee->id;
    attributes["name"] = callee->name;
    attributes["sizes"] = call.sizes;
    attributes["is_used"] = call.is_used;
  }
  return attributes;
}

class TorchLibrary : public runtime::Library {
 public:
  TorchLibrary(nb::object glue, bool is_gpu)
      : torch_(share_with_runtime(TorchCalls(std::move(glue)))), is_gpu_(is_gpu) {}

  bool takes(const graph::Node& node) const override {
    if (!is_floating(node.type.dtype)) return false;
    if (node.op == Op::kMatMul) return true;
    if (node.op == Op::kAttention) {
      return !node.get<graph::Attending>().causal || node.operands.size() == 3;
    }
    // PyTorch pads both ends alike, and a transposed convolution may then add to the far one.
    const auto& window = node.get<graph::Window>();
    for (size_t i = 0; i < window.kernel.size(); ++i) {
      const int64_t extra = window.pad_before[i] - window.pad_after[i];
      const int64_t most =
          node.op == Op::kConv ? 1 : std::max(window.strides[i], window.dilations[i]);
      if (window.pad_before[i] < 0 || extra < 0 || extra >= most) return false;
    }
    return window.kernel.size() <= 3;
  }

  // On a GPU, PyTorch would launch a kernel for a convolution's bias alone.
  bool adds_bias(const graph::Node& node) const override {
    return !is_gpu_ || node.op == Op::kMatMul;
  }

  // cuBLASLt's GELU is the form with tanh, and good enough only for a 16-bit result.
  bool fuses(const graph::Node& node, loop::Epilogue epilogue) const override {
    const bool is_linear_layer =
        node.op == Op::kMatMul && node.operands.size() == 3 && node.operands[1].rank() == 2;
    return is_gpu_ && is_linear_layer && is_half(node.type.dtype) && !epilogue.has_residual &&
           epilogue.activation != loop::Activation::kGelu;
  }

  bool writes_unaligned_rows() const override { return true; }

  bool allocates_results(const loop::ExternCall& call) const override {
    return !stores_result(call.op, call.attributes);
  }

  bool is_capturable(const runtime::Call& call) const override {
    const auto* callee = std::get_if<graph::Callee>(&call.attributes);
    // The attention ops of training pass random state in tensors that may be on the CPU.
    return !callee || (callee->kind == graph::Callee::Kind::kLibrary && !callee->has_effects &&
                       callee->name.find("attention") == std::string::npos);
  }

  runtime::Routine prepare(const runtime::Call& call) override {
    const nb::gil_scoped_acquire gil;
    nb::list operands, results;
    for (const TensorSpec& spec : call.operands) operands.append(torch_->describe(spec));
    for (const TensorSpec& spec : call.results) results.append(torch_->describe(spec));
    const bool allocates = !stores_result(call.op, call.attributes);
    nb::dict attributes = attributes_of(call);
    if (call.op == Op::kConv) attributes["has_out"] = !allocates;
    const auto function =
        share_with_runtime(torch_->glue.attr("prepare")(call.op, attributes, operands, results));

    return [torch = torch_, function, call, allocates](std::span<const Memory> operands,
                                                       std::span<Memory> results, Stream) {
      const nb::gil_scoped_acquire gil;
      nb::list tensors;
      for (size_t i = 0; i < operands.size(); ++i) {
        tensors.append(torch->view(operands[i], call.operands[i]));
      }
      if (!allocates) tensors.append(torch->view(results[0], call.results[0]));
      const nb::object given = (*function)(tensors);
      for (size_t i = 0; allocates && i < results.size(); ++i) {
        if (nb::object result = given[i]; !result.is_none()) results[i] = memory_of(result);
      }
    };
  }

 private:
  // Matmuls and cuDNN's plain convolutions take an `out`.
  bool stores_result(Op op, const graph::Attributes& attributes) const {
    if (op != Op::kConv) return op == Op::kMatMul;
    const auto& window = std::get<graph::Window>(attributes);
    return is_gpu_ && window.groups == 1 && window.kernel.size() == 2;
  }

  std::shared_ptr<TorchCalls> torch_;
  bool is_gpu_;
};

}  // namespace

Memory memory_of(nb::object tensor) {
  static const nb::handle method = PyUnicode_InternFromString("data_ptr");
  auto* data = std::bit_cast<char*>(nb::cast<uintptr_t>(tensor.attr(method)()));
  return {data, std::make_shared<HeldTensor>(std::move(tensor), data)};
}

nb::object tensor_of(const Memory& memory) {
  return static_cast<const HeldTensor*>(memory.owner.get())->tensor;
}

std::shared_ptr<runtime::Host> make_torch_host(nb::object glue, bool is_gpu) {
  return std::make_shared<TorchHost>(std::move(glue), is_gpu);
}

std::shared_ptr<runtime::Library> make_torch_library(nb::object glue, bool is_gpu) {
  return std::make_shared<TorchLibrary>(std::move(glue), is_gpu);
}

}  // namespace sluice::python
