find_path(SPDLOG_INCLUDE_DIR spdlog/spdlog.h REQUIRED)

sluice_library(support USES ${SLUICE_FMT} Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(sluice_support
  PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
  PRIVATE ${SPDLOG_INCLUDE_DIR})
target_compile_definitions(sluice_support PRIVATE SPDLOG_FMT_EXTERNAL)
target_link_libraries(sluice_support PUBLIC nlohmann_json::nlohmann_json)
