foreach(part format checker simulator reports)
  add_subdirectory(${part})
endforeach()

add_library(sluice_cmdq INTERFACE)
target_link_libraries(sluice_cmdq INTERFACE sluice_cmdq_checker sluice_cmdq_reports)
