// rewrite IMAGE ARCHITECTURE KERNEL           prints the rewritten cubin, or why there is none
// rewrite IMAGE ARCHITECTURE KERNEL ROUNDS    damages the image that often, and counts the refusals

#include "share/rewrite/rewrite.h"

#include <iostream>
#include <random>

#include "share/rewrite/image.h"
#include "support/files.h"

using namespace sluice::share;

namespace {

// Headers and tables are at either end, and extreme values find the most.
std::string damaged(std::string image, std::mt19937_64& random) {
  for (uint64_t changes = 1 + random() % 4; changes > 0; --changes) {
    const size_t near = random() % std::min<size_t>(image.size() - 8, random() % 2 ? 160 : 2000);
    const size_t places[] = {near, image.size() - 8 - near, random() % (image.size() - 8)};
    const uint64_t values[] = {0, ~0ULL, 1ULL << 63, image.size(), random() % 256, random()};
    image.replace(places[random() % 3] & ~3, 4,
                  bytes_of(values[random() % 6]).substr(random() % 2 * 4, 4));
  }
  return random() % 16 ? image : image.substr(0, random() % image.size());
}

}  // namespace

int main(int count, char** words) {
  const std::string image = sluice::read_file(words[1], 1 << 30);
  const auto rewrite = [&](std::string_view bytes) {
    return rewrite_kernel(find_cubin(bytes, std::stoi(words[2]), words[3]), words[3]).cubin;
  };
  std::mt19937_64 random(0);
  int refusals = 0;
  for (int round = 0; round < (count > 4 ? std::stoi(words[4]) : 1); ++round) {
    try {
      const std::string cubin =
          rewrite(count > 4 ? damaged(image, random) : extent_of_image(image.data()));
      if (count == 4) std::cout << cubin;
    } catch (const Refusal& refusal) {
      if (count == 4) return std::cerr << refusal.what(), 2;
      ++refusals;
    }
  }
  if (count > 4) std::cout << refusals;
}
