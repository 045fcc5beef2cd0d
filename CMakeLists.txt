cmake_minimum_required(VERSION 3.25)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags of a release build")
project(sluice VERSION 0.1.0 LANGUAGES C CXX)

option(SLUICE_TESTS "Build the tests and the fake driver" OFF)
option(SLUICE_PYTHON "Build the Python extension" OFF)
option(SLUICE_CUDA "Use CUDA's headers where they are found" ON)
option(SLUICE_ONEDNN "Use oneDNN where it is found" ON)
set(SLUICE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")
set(SLUICE_FMT fmt::fmt-header-only CACHE STRING "fmt::fmt rebuilds faster, but is not for release")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

foreach(folder support gpu share graph onnx loop runtime cuda cpu cmdq npu pipeline cli)
  add_subdirectory(src/${folder})
endforeach()
include(cmake/Install.cmake)

if(SLUICE_PYTHON)
  add_subdirectory(python/bindings)
endif()

if(SLUICE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
