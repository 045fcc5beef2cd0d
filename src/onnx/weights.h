#pragma once

#include <onnx.pb.h>

#include "onnx/model.h"
#include "support/mapped_file.h"

namespace sluice::onnx {

// Bytes, and what keeps them alive.
struct Borrowed {
  std::string_view bytes;
  std::shared_ptr<const void> owner;
};

// An InputError if `contents` is what a clone holds in place of a large file.
void refuse_lfs_pointer(std::string_view contents, std::string_view subject);

// Turns a TensorProto into a tensor, whichever way it stores its elements.
class WeightReader {
 public:
  // External data must lie in one of `folders`.
  explicit WeightReader(std::vector<std::filesystem::path> folders)
      : folders_(std::move(folders)) {}

  // `raw_data` stands for the field of that name, if it was left in the file.
  Weight read(const ::onnx::TensorProto& proto, const std::optional<Borrowed>& raw_data = {},
              bool may_be_unaligned = false);
  Weight read(const ::onnx::SparseTensorProto& proto);

 private:
  Borrowed external_data(const ::onnx::TensorProto& proto, size_t expected_length);
  std::filesystem::path locate(const std::string& location) const;

  std::vector<std::filesystem::path> folders_;
  std::map<std::string, std::shared_ptr<MappedFile>> files_;
};

}  // namespace sluice::onnx
