find_path(SPDLOG_INCLUDE_DIR spdlog/spdlog.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX document_yaml)
sluice_library(support SOURCES ${sources} USES ${SLUICE_FMT} Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(sluice_support
  PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
  PRIVATE ${SPDLOG_INCLUDE_DIR})
target_compile_definitions(sluice_support PRIVATE SPDLOG_FMT_EXTERNAL SLUICE_VERSION="${PROJECT_VERSION}")
target_link_libraries(sluice_support PUBLIC nlohmann_json::nlohmann_json)

# Apart, so that the preloaded library does without yaml-cpp.
if(SLUICE_COMPILER)
  find_package(yaml-cpp REQUIRED)
  sluice_library(yaml SOURCES document_yaml.cpp USES sluice_support yaml-cpp)
endif()
