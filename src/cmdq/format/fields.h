#pragma once

#include <optional>
#include <string>

#include "cmdq/format/entry.h"
#include "support/document.h"
#include "support/json.h"

// A record's JSON form is described once, as calls on an `io` that is a FieldWriter or a
// FieldReader.
namespace sluice::cmdq {

inline constexpr std::string_view kRoleNames[] = {"activation", "weight", "kv", "embedding",
                                                  "aux",        "q",      "k",  "v"};

// The keys of one operand: PREFIX_bank, PREFIX_offset and so on.
struct OperandKeys {
  explicit OperandKeys(const std::string& prefix)
      : bank(prefix + "_bank"),
        offset(prefix == "dram" ? "dram_addr" : prefix + "_offset"),
        type(prefix + "_type"),
        strides(prefix + "_strides"),
        scale(prefix + "_scale"),
        zero_point(prefix + "_zero_point"),
        skip(prefix + "_skip") {}

  std::string bank, offset, type, strides, scale, zero_point, skip;
};

class FieldWriter {
 public:
  static constexpr bool kReads = false;

  // Adds to `object`, which must not have the keys yet.
  explicit FieldWriter(Json& object) : members_(object.get_ref<Json::object_t&>()) {
    members_.reserve(kUsualMembers);
  }

  void required(std::string_view key, const auto& value) {
    members_.emplace_back(key, form(value));
  }

  // Left out while it has its usual value.
  template <class T>
  void optional(std::string_view key, const T& value, const std::type_identity_t<T>& usual = {}) {
    if (!(value == usual)) required(key, value);
  }

  void label(std::string_view key, int32_t value, int32_t usual) { optional(key, value, usual); }

  void nested(std::string_view key, const auto& describe) {
    Json object = Json::object();
    FieldWriter inner(object);
    describe(inner);
    members_.emplace_back(key, std::move(object));
  }

  void records(std::string_view key, const auto& items, const auto& describe) {
    Json list = Json::array();
    for (const auto& item : items) {
      FieldWriter inner(list.emplace_back(Json::object()));
      describe(inner, item);
    }
    members_.emplace_back(key, std::move(list));
  }

  // One of the format's `qbits` fields. Gives the type that operands have unless they name another.
  Type width(std::string_view key, Type type) {
    required(key, bits_of(type));
    return integer_type(bits_of(type));
  }

  bool has(const OperandKeys&, const Operand& operand) const { return bool(operand); }

 private:
  static constexpr size_t kUsualMembers = 32;

  static Json form(const auto& value) { return value; }
  static Json form(float value) { return json_real(value); }
  static Json form(Role value) { return kRoleNames[int(value)]; }
  static Json form(Type value) { return name_of(value); }
  static Json form(const Dims& value) { return Json::array_t(value.begin(), value.end()); }

  template <class T>
  static Json form(const std::optional<T>& value) {
    return value ? form(*value) : Json();
  }

  Json::object_t& members_;
};

class FieldReader {
 public:
  static constexpr bool kReads = true;

  explicit FieldReader(Value object) : object_(object) {}

  Value operator[](std::string_view key) const { return object_[key]; }

  void required(std::string_view key, auto& value) const { read(object_[key], value); }

  template <class T>
  void optional(std::string_view key, T& value, const std::type_identity_t<T>& usual = {}) const {
    if (const Value given = object_[key]) {
      read(given, value);
    } else {
      value = usual;
    }
  }

  // A number that means nothing to the run. Other writers may put a name there, which is dropped.
  void label(std::string_view key, int32_t& value, int32_t usual) const {
    value = usual;
    if (object_[key].is_number()) required(key, value);
  }

  void nested(std::string_view key, const auto& describe) const {
    FieldReader inner(object_[key]);
    describe(inner);
  }

  void records(std::string_view key, auto& items, const auto& describe) const {
    for (const Value& item : object_[key].items()) {
      FieldReader inner(item);
      describe(inner, items.emplace_back());
    }
  }

  Type width(std::string_view key, Type) const;
  bool has(const OperandKeys& keys, const Operand&) const { return bool(object_[keys.bank]); }

 private:
  static void read(const Value& given, int32_t& value);
  static void read(const Value& given, int64_t& value);
  static void read(const Value& given, float& value);
  static void read(const Value& given, double& value) { value = given.number(); }
  static void read(const Value& given, bool& value) { value = given.boolean(); }
  static void read(const Value& given, std::string& value) { value = given.text(); }
  static void read(const Value& given, Role& value) { value = Role(given.choice(kRoleNames)); }
  static void read(const Value& given, Type& value) { value = Type(given.choice(kTypeNames)); }
  static void read(const Value& given, Dims& value);

  template <class T>
  static void read(const Value& given, std::optional<T>& value) {
    read(given, value.emplace());
  }

  template <class T>
  static void read(const Value& given, std::vector<T>& values) {
    if (!given) given.refuse("missing; expected a list");
    for (const Value& item : given.items()) read(item, values.emplace_back());
  }

  Value object_;
};

// An operand that a command must have. One in DRAM has no bank.
void describe_operand(auto& io, const OperandKeys& keys, auto& operand, Type usual) {
  if (operand.bank != kDram) io.required(keys.bank, operand.bank);
  io.required(keys.offset, operand.offset);
  io.optional(keys.type, operand.type, usual);
  io.optional(keys.strides, operand.strides);
  io.optional(keys.scale, operand.scale, 1);
  io.optional(keys.zero_point, operand.zero_point);
  io.optional(keys.skip, operand.skip);
}

void describe_ports(auto& outer, std::string_view key, auto& ports) {
  static const OperandKeys keys("dram");
  outer.records(key, ports, [](auto& io, auto& port) {
    io.required("name", port.name);
    io.required("dtype", port.dtype);
    io.required("shape", port.shape);
    describe_operand(io, keys, port.data, Type::kFloat32);
  });
}

}  // namespace sluice::cmdq
