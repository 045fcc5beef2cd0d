#include "share/rewrite/rewrite.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <utility>

#include "share/rewrite/sass.h"
#include "support/rounding.h"

namespace sluice::share {
namespace {

using sass::Instruction;

bool is_among(uint64_t value, std::initializer_list<uint64_t> values) {
  return std::ranges::count(values, value);
}

// A kernel's .nv.info section: a run of attributes, each a format, a name, and a value or a size.
struct KernelInfo {
  static constexpr uint8_t kBank = 0x0a, kExternals = 0x0f, kParameter = 0x17,
                           kParametersSize = 0x19, kSystemCalls = 0x46;
  static constexpr uint8_t kSized = 4;
  struct Head {
    uint8_t format, name;
    uint16_t value;
  };
  struct ParameterRecord {
    uint32_t index;
    uint16_t ordinal, offset;
    uint32_t flags : 18, size : 14;
  };

  explicit KernelInfo(std::string_view section) : bytes(section) {
    for (size_t at = 0; at < bytes.size();) {
      const auto head = read_at<Head>(bytes, at);
      const std::string_view body =
          part_of(bytes, at + sizeof head, head.format == kSized ? head.value : 0);
      read(head, body, at);
      at += sizeof head + body.size();
    }
    if (!size_at || !bank_at) throw Refusal("it has no parameters");
    for (const Parameter& one : parameters) {
      if (one.size == 0 || one.offset + one.size > parameters_size)
        throw Refusal("its image is malformed");
    }
  }

  void read(Head head, std::string_view body, size_t at) {
    if (head.name == kParametersSize) {
      parameters_size = head.value;
      size_at = at + offsetof(Head, value);
    } else if (head.name == kBank) {
      base = read_at<uint16_t>(body, 4);
      bank_at = at + sizeof head + 6;
    } else if (head.name == kParameter) {
      const auto record = read_at<ParameterRecord>(body, 0);
      parameters.resize(std::max<size_t>(parameters.size(), record.ordinal + 1));
      parameters[record.ordinal] = {record.offset, record.size};
    } else if (head.name == kExternals || head.name == kSystemCalls) {
      auto& list = head.name == kExternals ? externals : system_calls;
      for (size_t i = 0; i < body.size(); i += 4) list.insert(read_at<uint32_t>(body, i));
    } else if (!is_among(head.name,
                         {0x04, 0x05, 0x10, 0x1b, 0x1c, 0x1e, 0x28, 0x29, 0x2b, 0x2e, 0x31, 0x34,
                          0x35, 0x36, 0x37, 0x38, 0x39, 0x44, 0x4c, 0x50, 0x54, 0x55, 0x5f})) {
      // Those give limits, or list instructions that stay where they are. Clusters are among the
      // rest.
      throw Refusal("it has an attribute that Sluice doesn't know");
    }
  }

  // Gives the range's offset in the constant bank.
  uint32_t add_range() {
    constexpr uint32_t kMostParameterBytes = 4096, kInConstantBank = 0x1f000;
    const auto offset = static_cast<uint16_t>(round_up(parameters_size, alignof(BlockRange)));
    const size_t size = offset + sizeof(BlockRange);
    if (parameters_size > kMostParameterBytes || size > kMostParameterBytes)
      throw Refusal("its parameters leave no room for one more");
    write_at<uint16_t>(bytes, size_at, size);
    write_at<uint16_t>(bytes, bank_at, size);
    bytes += bytes_of(Head{kSized, kParameter, sizeof(ParameterRecord)});
    bytes += bytes_of(ParameterRecord{0, static_cast<uint16_t>(parameters.size()), offset,
                                      kInConstantBank, sizeof(BlockRange)});
    return base + offset;
  }

  std::string bytes;
  std::vector<Parameter> parameters;
  std::set<uint32_t> externals, system_calls;  // Symbols; the offsets of the calls to them.
  uint32_t base = 0, parameters_size = 0;      // In the constant bank.
  size_t size_at = 0, bank_at = 0;
};

// Bank 4 holds the addresses of a module's globals, of which a copy has its own. That is harmless
// only for the constants that compilers make. Gives those slots.
std::set<uint64_t> harmless_globals(const Cubin& cubin) {
  std::set<uint64_t> slots;
  for (const auto& [section, size] : {std::pair(".rela.nv.constant4", sizeof(Elf64_Rela)),
                                      {".rel.nv.constant4", sizeof(Elf64_Rel)}}) {
    const std::string_view table = cubin.contents(section);
    for (size_t at = 0; at < table.size(); at += size) {
      const auto relocation = read_at<Elf64_Rel>(table, at);
      const std::string_view name = cubin.symbol_name(ELF64_R_SYM(relocation.r_info));
      for (const char* made : {"$str", "__unnamed_", "__cudart_", "__assertfail", "assertMessage_",
                               "assertFile_", "assertFunc_"}) {
        if (name.starts_with(made)) slots.insert(relocation.r_offset);
      }
    }
  }
  return slots;
}

void check_constant(sass::Constant constant, const KernelInfo& info,
                    const std::set<uint64_t>& globals, int architecture) {
  constexpr uint64_t kSizesAndWindows = 0x30, kParametersAddress = 0x198,
                     kParametersAddressOn80 = 0x40;
  const uint64_t offset = constant.offset & ~uint64_t{7};
  if (constant.bank == 0) {
    // The driver fills what lies before the parameters, and much of it describes the launch.
    const bool is_known = architecture < 90 ? is_among(offset, {0x118, kParametersAddressOn80})
                                            : is_among(offset, {0x208, kParametersAddress});
    if (constant.is_indexed || offset < kSizesAndWindows || offset >= info.base || is_known) return;
    throw Refusal("it reads more of its launch than the grid");
  }
  // Bank 2 is the compiler's, and a system call's address is fetched by index.
  const bool is_harmless =
      constant.is_indexed ? !info.system_calls.empty() : globals.contains(offset);
  if (constant.bank != 2 && !(constant.bank == 4 && is_harmless))
    throw Refusal("it uses its module's variables");
}

void check_understood(const std::vector<Instruction>& code, const Cubin& cubin,
                      const std::string& kernel, const KernelInfo& info) {
  // Any other function may return, having read blockIdx or changed the uniform registers.
  constexpr const char* kCalls = "it calls a function outside itself";
  for (const uint32_t symbol : info.externals) {
    if (cubin.symbol_name(symbol) != "__assertfail") throw Refusal(kCalls);
  }
  if (!cubin.contents(".rela.text." + kernel).empty() ||
      !cubin.contents(".rel.text." + kernel).empty())
    throw Refusal(kCalls);
  // The first instruction sets the stack pointer, and does the same anywhere.
  const auto first = code.empty() ? std::nullopt : sass::constant_operand(code[0]);
  if (!first || first->bank != 0 || first->offset != 0x28)
    throw Refusal("it starts in an unknown way");

  const std::set<uint64_t> globals = harmless_globals(cubin);
  for (size_t index = 0; index < code.size(); ++index) {
    const Instruction one = code[index];
    if (sass::is_call(one) && one.opcode() != sass::kRelativeCall &&
        !info.system_calls.contains(index * sizeof one))
      throw Refusal(kCalls);
    if (const auto constant = sass::constant_operand(one)) {
      if (one.has_uniform_operand() && one.opcode() != sass::kIndexedULDC)
        throw Refusal("it uses its module's variables");
      check_constant(*constant, info, globals, cubin.architecture());
    }
    // The lane, thread and block, lane masks, clocks, the block's rank in its cluster, and zero.
    const uint64_t special = sass::special_register(one).value_or(0);
    if (!is_among(special, {0x00, 0x21, 0x22, 0x23, 0x25, 0x26, 0x27, 0x38, 0x39, 0x3a, 0x3b, 0x3c,
                            0x50, 0x51, 0x52, 0x53, 0x88, 0xff})) {
      throw Refusal("it reads a special register that Sluice doesn't know");
    }
  }
}

// The first instruction becomes a branch to a prologue at the end, which keeps each true block
// index in a uniform register that the kernel never names. Each read of one becomes a move.
void shift_grid(std::vector<Instruction>& code, uint32_t range, int architecture) {
  constexpr uint64_t kScratch = 4;  // Compilers start here, so it is free only before the kernel.
  uint64_t free = ~uint64_t{0} >> (64 - sass::kUniformRegisters) & ~uint64_t{0} << (kScratch + 1);
  for (const Instruction one : code) free &= ~sass::uniform_registers(one);

  std::map<uint64_t, uint64_t> homes;  // By axis.
  for (Instruction& one : code) {
    if (const uint64_t axis = sass::special_register(one).value_or(0) - sass::kBlockIndexX;
        axis < 3) {
      if (one.opcode() == sass::kCS2R || (!homes.contains(axis) && !free))
        throw Refusal("it has no uniform register to spare");
      const uint64_t home = homes.try_emplace(axis, std::bit_width(free) - 1).first->second;
      free &= ~(uint64_t{1} << home);
      one = sass::move_from_uniform(one, home);
    } else if (const auto constant = sass::constant_operand(one);
               constant && constant->bank == 0 && !constant->is_indexed) {
      // A wide load may start at blockDim and reach gridDim.
      if (constant->offset < offsetof(BlockRange, first))
        sass::set_constant_offset(one, range + constant->offset);
    }
  }

  const auto end = [&] { return static_cast<int64_t>(code.size() * sizeof(Instruction)); };
  const Instruction first = std::exchange(code[0], sass::branch(0, end(), architecture));
  for (const auto& [axis, home] : homes) {
    code.push_back(sass::read_special(home, sass::kBlockIndexX + axis, axis));
    code.push_back(sass::load_uniform(kScratch, range + offsetof(BlockRange, first) + 4 * axis));
    code.push_back(sass::add_uniform(home, kScratch).waits_for(1 << axis));
  }
  code.push_back(first);
  code.push_back(sass::branch(end(), sizeof(Instruction), architecture));
  // As compilers end a kernel, since instructions are fetched ahead.
  code.push_back(sass::branch(end(), end(), architecture));
  code.resize(round_up(code.size() + 8, 8), Instruction(sass::kNop, 0));
}

void resize_symbol(Cubin& cubin, size_t section, uint64_t old_size, uint64_t new_size) {
  std::string table(cubin.contents(".symtab"));
  for (size_t at = 0; at < table.size(); at += sizeof(Elf64_Sym)) {
    auto symbol = read_at<Elf64_Sym>(table, at);
    if (symbol.st_shndx != section || ELF64_ST_TYPE(symbol.st_info) != STT_FUNC ||
        symbol.st_value != 0)
      continue;
    symbol.st_size += new_size - old_size;
    write_at(table, at, symbol);
  }
  cubin.replace(".symtab", table);
}

}  // namespace

bool can_rewrite(int architecture) { return architecture >= 80 && architecture <= 90; }

RewrittenKernel rewrite_kernel(Cubin cubin, const std::string& kernel) {
  if (!can_rewrite(cubin.architecture())) throw Refusal("Sluice doesn't know its architecture");
  const std::string text = ".text." + kernel, bank = ".nv.constant0." + kernel;
  KernelInfo info(cubin.contents(".nv.info." + kernel));
  const std::string_view stored = cubin.contents(text);
  std::vector<Instruction> code;
  for (size_t at = 0; at < stored.size(); at += sizeof(Instruction))
    code.push_back(read_at<Instruction>(stored, at));
  check_understood(code, cubin, kernel, info);

  const uint32_t range = info.add_range();
  shift_grid(code, range, cubin.architecture());
  const std::string_view shifted(reinterpret_cast<const char*>(code.data()),
                                 code.size() * sizeof code[0]);
  resize_symbol(cubin, cubin.find(text)->index, stored.size(), shifted.size());
  cubin.replace(text, shifted);
  cubin.replace(".nv.info." + kernel, info.bytes);
  std::string constants(cubin.contents(bank));
  constants.resize(range + sizeof(BlockRange));
  cubin.replace(bank, constants);
  return {std::move(cubin).release(), info.parameters};
}

}  // namespace sluice::share
