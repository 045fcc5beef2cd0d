# One target per folder, so that an include against the layering fails to link.

# Sources that the build writes. Linting needs them without building the rest.
add_custom_target(sluice_generated)

# Every GoogleTest program.
add_custom_target(sluice_tests)

# sluice_library(NAME [SOURCES file...] [USES target...])
# The static library sluice_NAME, by default from every source under the current folder.
function(sluice_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  if(NOT arg_SOURCES)
    file(GLOB_RECURSE arg_SOURCES CONFIGURE_DEPENDS *.cpp)
  endif()
  add_library(sluice_${name} STATIC ${arg_SOURCES})
  target_link_libraries(sluice_${name} PUBLIC ${arg_USES})
endfunction()

# sluice_test(NAME [USES target...])
# The GoogleTest program NAME_test, from every *_test.cpp in the current folder.
function(sluice_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES")
  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE ${arg_USES} GTest::gmock_main)
  add_dependencies(sluice_tests ${name}_test)
  target_compile_options(${name}_test PRIVATE -O0)  # Test bodies cost more to optimise than to run.
  gtest_discover_tests(${name}_test TEST_PREFIX ${name}. DISCOVERY_MODE PRE_TEST
                       PROPERTIES TIMEOUT 120)
endfunction()

# sluice_embed(TARGET file...)
# Lets TARGET's sources `#include "FILE.inc"`, which is the text of FILE as a string literal.
function(sluice_embed target)
  foreach(file ${ARGN})
    file(READ ${file} text)
    file(CONFIGURE OUTPUT ${file}.inc CONTENT "R\"embedded(@text@)embedded\"" @ONLY)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  endforeach()
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
