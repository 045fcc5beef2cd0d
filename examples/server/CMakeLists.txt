cmake_minimum_required(VERSION 3.25)
project(serve LANGUAGES CXX)

find_package(sluice 0.1 REQUIRED)

add_executable(serve main.cpp)
target_link_libraries(serve PRIVATE sluice::sluice sluice::share)
