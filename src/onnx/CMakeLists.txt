find_package(Protobuf REQUIRED)

# Debian's libonnx stops at opset 17, so the schema comes from the onnx wheel.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('onnx').submodule_search_locations[0], end='')"
  OUTPUT_VARIABLE onnx_wheel COMMAND_ERROR_IS_FATAL ANY)
add_custom_command(
  OUTPUT onnx.pb.cc onnx.pb.h
  COMMAND protobuf::protoc -I ${onnx_wheel} --cpp_out ${CMAKE_CURRENT_BINARY_DIR} onnx.proto
  DEPENDS ${onnx_wheel}/onnx.proto)
add_custom_target(sluice_schema_source DEPENDS onnx.pb.h)
add_dependencies(sluice_generated sluice_schema_source)

sluice_library(onnx_schema SOURCES onnx.pb.cc USES protobuf::libprotobuf-lite)
add_dependencies(sluice_onnx_schema sluice_schema_source)
target_include_directories(sluice_onnx_schema SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
set_target_properties(sluice_onnx_schema PROPERTIES UNITY_BUILD OFF)

sluice_library(onnx USES sluice_graph)
target_link_libraries(sluice_onnx PRIVATE sluice_onnx_schema)
