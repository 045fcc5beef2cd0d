sluice_library(kubernetes_stub SOURCES device_plugin_stub.cpp USES sluice_agent)

if(NOT SLUICE_CLUSTERS)
  return()
endif()

# gRPC's own CMake package would also want its plugins for six other languages.
find_package(Protobuf QUIET)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
find_path(GRPC_INCLUDE_DIR grpcpp/grpcpp.h)
find_package(PkgConfig QUIET)
if(PkgConfig_FOUND AND GRPC_INCLUDE_DIR)
  pkg_check_modules(GRPC QUIET IMPORTED_TARGET grpc++)
endif()
if(NOT Protobuf_FOUND OR NOT GRPC_CPP_PLUGIN OR NOT GRPC_FOUND)
  message(STATUS "Building without gRPC, and so without the Kubernetes device plugin")
  return()
endif()

foreach(schema device_plugin pod_resources)
  set(outputs ${schema}.pb.cc ${schema}.grpc.pb.cc)
  add_custom_command(
    OUTPUT ${outputs} ${schema}.pb.h ${schema}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out . --grpc_out .
            --plugin protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${schema}.proto
    DEPENDS ${schema}.proto)
  list(APPEND generated ${outputs})
endforeach()
add_custom_target(sluice_kubelet_source DEPENDS ${generated})
add_dependencies(sluice_generated sluice_kubelet_source)

sluice_library(kubelet_schema SOURCES ${generated} USES PkgConfig::GRPC protobuf::libprotobuf)
add_dependencies(sluice_kubelet_schema sluice_kubelet_source)
target_include_directories(sluice_kubelet_schema SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
set_target_properties(sluice_kubelet_schema PROPERTIES UNITY_BUILD OFF)

sluice_library(kubernetes SOURCES device_plugin.cpp kubelet.cpp resource.cpp
               USES sluice_agent sluice_kubelet_schema)

# It answers a few calls for each pod, and optimising gRPC's templates takes a minute.
target_compile_options(sluice_kubelet_schema PRIVATE -O0)
target_compile_options(sluice_kubernetes PRIVATE -O0)
