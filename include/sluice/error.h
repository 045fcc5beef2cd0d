#pragma once

#include <stdexcept>

#define SLUICE_API __attribute__((visibility("default")))

namespace sluice {

// Anything that Sluice throws. As such: the machine refused, as a full disk or a driver does.
class SLUICE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The caller's mistake: a bad file, flag or argument. The message names the cause.
class SLUICE_API InputError : public Error {
 public:
  using Error::Error;
};

// Valid input that Sluice does not handle.
class SLUICE_API UnsupportedError : public InputError {
 public:
  using InputError::InputError;
};

// A bug in Sluice.
class SLUICE_API InternalError : public Error {
 public:
  using Error::Error;
};

}  // namespace sluice
