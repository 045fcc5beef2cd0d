#pragma once

#include <functional>
#include <vector>

#include "share/engine/submit.h"
#include "share/product.h"

namespace sluice::share {

// Gives a product, or a slice of one, to a library, and returns its status. Zero is success.
using ProductRunner = std::function<int(const Product&)>;

// As a library names it.
using Algorithm = std::array<uint64_t, 8>;

// One call to a library for a matrix product, or for a convolution, which is one for each image.
struct ProductCall {
  const char* name;
  Product product;
  CUstream stream;
  uint64_t variant;  // Stands for whatever else may decide which kernel the library picks.
  ProductRunner run;
  // Optional. Left to itself, a library may pick another kernel for a smaller shape. These list
  // algorithms that it might use for the whole, and run a slice with one of them.
  std::function<std::vector<Algorithm>()> algorithms;
  std::function<int(const Product&, const Algorithm&)> run_pinned;
  // A convolution reads less than its products would, since their patches overlap.
  std::optional<double> convolution_bytes;

  bool is_convolution() const { return convolution_bytes.has_value(); }
};

// Whether a product is big enough to be worth a look, in a process that may cut it.
bool may_slice(const Product& product);

// Runs the call as one operation or, if it is long and its client may have to yield, as several.
int run_product(const ProductCall& call);

}  // namespace sluice::share
