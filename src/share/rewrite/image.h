#pragma once

#include "share/rewrite/cubin.h"

// What programs hand to the driver's load calls: a cubin, PTX, or a fat binary of several.
namespace sluice::share {

// The bytes of an image that the driver has accepted, which tells only where it starts. Empty for
// PTX.
std::string_view extent_of_image(const void* image);

// The cubin in which a GPU of that architecture finds the kernel. Throws a Refusal.
Cubin find_cubin(std::string_view image, int architecture, std::string_view kernel);

}  // namespace sluice::share
