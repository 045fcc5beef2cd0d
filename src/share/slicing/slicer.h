#pragma once

#include <bit>

#include "share/runtime/submit.h"
#include "share/slicing/cut.h"

// Runs a library's long call as several short ones, so that its client can yield between them.
namespace sluice::share {

// As a library names it.
using Algorithm = std::array<uint64_t, 8>;

// One call to a library for a matmul, or for a convolution, which is one for each image.
struct MatmulCall {
  const char* name;
  Matmul matmul;
  // Every other setting of the call, each known to be safe in slices. Calls share a plan only if
  // these are the same.
  std::string settings;
  // Gives the matmul, or a slice of it, to the library, and returns its status. Zero is success.
  std::function<int(const Matmul&)> run;
  // Optional. Left to itself, a library may pick another kernel for a smaller shape. These list
  // algorithms that it might use for the whole, and run a slice with one of them.
  std::function<std::vector<Algorithm>()> algorithms;
  std::function<int(const Matmul&, const Algorithm&)> run_pinned;
  // A convolution reads less than its matmuls would, since their patches overlap.
  std::optional<double> convolution_bytes;
};

// Adds values without padding to a key.
template <class... Values>
std::string& append_bytes(std::string& key, const Values&... values) {
  static_assert((std::has_unique_object_representations_v<Values> && ...));
  (key.append(reinterpret_cast<const char*>(&values), sizeof(Values)), ...);
  return key;
}

// Of an address, as far as libraries tell alignments apart.
inline uint32_t alignment_of(uintptr_t address) { return 1U << std::countr_zero(address | 256); }

// Whether a matmul is big enough to be worth a look, and of types that can be cut.
bool is_candidate(const Matmul& matmul);

struct SliceRequest {
  Client* client = nullptr;
  Nanos length{};
  bool is_captured = false;

  explicit operator bool() const { return length > 0ns; }
};

// False if work on that stream should stay whole at the moment, or that call is known to be short.
SliceRequest request_slices(Process& process, CUstream stream, const Annotation* call = nullptr);

// Gives the library's status.
int run_in_slices(const MatmulCall& call, const SliceRequest& request);

}  // namespace sluice::share
