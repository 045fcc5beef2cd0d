#pragma once

#include <elf.h>

#include <optional>
#include <vector>

#include "share/rewrite/bytes.h"

namespace sluice::share {

// The ELF file that holds a module's machine code. Whatever is malformed is a Refusal.
class Cubin {
 public:
  struct Section : Elf64_Shdr {
    size_t index;
  };

  explicit Cubin(std::string bytes);

  // 90 for sm_90.
  int architecture() const;
  std::optional<Section> find(std::string_view name) const;
  // Empty if there is no such section.
  std::string_view contents(std::string_view name) const;
  std::string_view symbol_name(uint64_t index) const;

  // The new contents may be longer. All that follows in the file then moves.
  void replace(std::string_view name, std::string_view contents);
  std::string release() && { return std::move(bytes_); }

 private:
  Elf64_Ehdr header() const { return read_at<Elf64_Ehdr>(bytes_, 0); }
  Section section(size_t index) const;
  std::string_view text_at(size_t table, uint64_t offset) const;
  void make_room(uint64_t at, uint64_t size);

  std::string bytes_;
};

}  // namespace sluice::share
