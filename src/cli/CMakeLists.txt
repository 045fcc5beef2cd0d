find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(sluice ${sources})
target_link_libraries(sluice PRIVATE sluice_pipeline sluice_share CLI11::CLI11)
