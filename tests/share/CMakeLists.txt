sluice_test(share USES sluice_share)

if(NOT TARGET sluice_preload)
  return()
endif()
add_subdirectory(engine)

# Everything in this block lands in fake/, where only those who ask for it find it.
block()
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake)
  set(CMAKE_CXX_VISIBILITY_PRESET default)

  add_library(fake_driver OBJECT fake/device.cpp fake/graphs.cpp fake/memory.cpp fake/streams.cpp)
  target_link_libraries(fake_driver PUBLIC sluice_cuda_headers)

  add_library(fake_cuda SHARED $<TARGET_OBJECTS:fake_driver>)
  set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  target_link_libraries(fake_cuda PUBLIC sluice_cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(fake_cuda PRIVATE
    LINKER:-Bsymbolic LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/fake/exports.map)

  add_library(fake_old_cuda SHARED $<TARGET_OBJECTS:fake_driver>)
  set_target_properties(fake_old_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake/old)
  target_link_libraries(fake_old_cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(fake_old_cuda PRIVATE
    LINKER:-Bsymbolic LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/fake/old_exports.map)

  add_library(fake_libraries SHARED fake/cudnn.cpp fake/libraries.cpp fake/nccl.cpp)
  set_target_properties(fake_libraries PROPERTIES OUTPUT_NAME cublas SOVERSION 0)
  target_link_libraries(fake_libraries PUBLIC fake_cuda)
  if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
    target_sources(fake_libraries PRIVATE fake/qemu_mremap.c)
  endif()

  add_library(other_release SHARED programs/other_release.c)
  set_target_properties(other_release PROPERTIES OUTPUT_NAME cublas SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake/other)

  add_library(neighbour SHARED programs/neighbour.c)

  add_executable(rewrite programs/rewrite.cpp)
  target_link_libraries(rewrite PRIVATE sluice_share)

  add_executable(actor programs/actor.cpp)
  target_include_directories(actor PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(actor PRIVATE fake_libraries)
  add_dependencies(actor sluice_preload neighbour other_release rewrite fake_old_cuda)
endblock()
