#pragma once

#include "cmdq/format/entry.h"
#include "cmdq/format/hardware.h"

namespace sluice::cmdq {

// The format's rules for one entry alone. An entry that passes can be priced and executed without
// leaving its banks. The InputError doesn't say which entry it was.
void check_entry(const Entry& entry, const Hardware& hardware, int64_t max_position);

// The rules for any view: its strides fit its shape, and its number format makes sense.
void check_view(std::string_view name, const Operand& operand, const Dims& shape);

}  // namespace sluice::cmdq
