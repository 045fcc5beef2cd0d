cmake_minimum_required(VERSION 3.25)
project(compile_for_npu LANGUAGES CXX)

find_package(sluice 0.1 REQUIRED)

add_executable(compile_for_npu main.cpp)
target_link_libraries(compile_for_npu PRIVATE sluice::sluice)
