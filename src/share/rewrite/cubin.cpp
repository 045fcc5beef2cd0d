#include "share/rewrite/cubin.h"

#include "support/rounding.h"

namespace sluice::share {

Cubin::Cubin(std::string bytes) : bytes_(std::move(bytes)) {
  const Elf64_Ehdr elf = header();
  const int abi = elf.e_ident[EI_ABIVERSION];
  if (!bytes_.starts_with(ELFMAG) || elf.e_ident[EI_CLASS] != ELFCLASS64 ||
      elf.e_machine != EM_CUDA || elf.e_type != ET_EXEC || elf.e_shentsize != sizeof(Elf64_Shdr) ||
      (elf.e_phnum > 0 && elf.e_phentsize != sizeof(Elf64_Phdr)) || (abi != 7 && abi != 8)) {
    throw Refusal("its image is of an unknown kind");
  }
}

int Cubin::architecture() const {
  const Elf64_Ehdr elf = header();
  return static_cast<int>(elf.e_flags >> (elf.e_ident[EI_ABIVERSION] == 7 ? 0 : 8) & 0xff);
}

Cubin::Section Cubin::section(size_t index) const {
  return {read_at<Elf64_Shdr>(bytes_, header().e_shoff + index * sizeof(Elf64_Shdr)), index};
}

std::string_view Cubin::text_at(size_t table, uint64_t offset) const {
  const Section strings = section(table);
  const std::string_view all = part_of(bytes_, strings.sh_offset, strings.sh_size);
  return part_of(all, offset, all.find('\0', offset) - offset);
}

std::optional<Cubin::Section> Cubin::find(std::string_view name) const {
  const Elf64_Ehdr elf = header();
  for (size_t index = 0; index < elf.e_shnum; ++index) {
    if (const Section one = section(index); text_at(elf.e_shstrndx, one.sh_name) == name)
      return one;
  }
  return std::nullopt;
}

std::string_view Cubin::contents(std::string_view name) const {
  const std::optional<Section> found = find(name);
  return found ? part_of(bytes_, found->sh_offset, found->sh_size) : std::string_view();
}

std::string_view Cubin::symbol_name(uint64_t index) const {
  const auto symbol = read_at<Elf64_Sym>(contents(".symtab"), index * sizeof(Elf64_Sym));
  return text_at(find(".symtab")->sh_link, symbol.st_name);
}

void Cubin::replace(std::string_view name, std::string_view contents) {
  std::optional<Section> found = find(name);
  if (!found || this->contents(name).empty() || contents.size() < found->sh_size) {
    throw Refusal("its image lacks a section");
  }
  constexpr int64_t kStrictestAlignment = 1024;
  make_room(found->sh_offset + found->sh_size,
            round_up(contents.size() - found->sh_size, kStrictestAlignment));
  bytes_.replace(found->sh_offset, contents.size(), contents);
  found->sh_size = contents.size();
  write_at<Elf64_Shdr>(bytes_, header().e_shoff + found->index * sizeof(Elf64_Shdr), *found);
}

void Cubin::make_room(uint64_t at, uint64_t size) {
  Elf64_Ehdr elf = header();
  const auto move = [&](uint64_t& offset) { offset += offset >= at ? size : 0; };
  for (size_t index = 0; index < elf.e_shnum; ++index) {
    Elf64_Shdr one = section(index);
    move(one.sh_offset);
    write_at(bytes_, elf.e_shoff + index * sizeof one, one);
  }
  for (size_t index = 0; index < elf.e_phnum; ++index) {
    auto segment = read_at<Elf64_Phdr>(bytes_, elf.e_phoff + index * sizeof(Elf64_Phdr));
    if (segment.p_offset < at && at <= segment.p_offset + segment.p_filesz) {
      segment.p_filesz += size;
      segment.p_memsz += size;
    }
    move(segment.p_offset);
    write_at(bytes_, elf.e_phoff + index * sizeof segment, segment);
  }
  move(elf.e_shoff);
  move(elf.e_phoff);
  write_at(bytes_, 0, elf);
  bytes_.insert(at, size, '\0');
}

}  // namespace sluice::share
