# Packages that several folders use. A folder finds for itself what it alone needs.

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
if(fmt_VERSION VERSION_LESS 10 AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  # False alarms inside fmt's float formatting, in every file that uses it.
  add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-array-bounds;-Wno-stringop-overflow>")
endif()
find_package(nlohmann_json REQUIRED)

if(SLUICE_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
endif()

function(reject_older_cuda accepted folder)
  if(EXISTS ${folder}/cuda.h)
    file(STRINGS ${folder}/cuda.h version REGEX "^#define CUDA_VERSION ")
    string(REGEX MATCH "[0-9]+" version "${version}")
    if(version LESS 13000)
      set(${accepted} FALSE PARENT_SCOPE)
    endif()
  endif()
endfunction()

# NVIDIA's libraries are loaded at run time, so their headers are all that the build needs.
# They come from a CUDA 13 toolkit, or else from the wheels that PyTorch installs.
set(SLUICE_HAVE_CUDA OFF)
if(SLUICE_CUDA)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
    OUTPUT_VARIABLE nvidia_wheels ERROR_QUIET)
  add_library(sluice_cuda_headers INTERFACE)
  set(SLUICE_HAVE_CUDA ON)
  foreach(header cuda.h nvrtc.h cublasLt.h cudnn.h nccl.h crt/host_defines.h)
    string(MAKE_C_IDENTIFIER SLUICE_DIR_OF_${header} folder)
    find_path(${folder} ${header}
      HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda ${nvidia_wheels}
      PATH_SUFFIXES include cu13/include cudnn/include nccl/include
      VALIDATOR reject_older_cuda)
    if(${folder})
      target_include_directories(sluice_cuda_headers SYSTEM INTERFACE ${${folder}})
    else()
      message(WARNING "No ${header} of CUDA 13: building without the scheduler and the CUDA back end")
      set(SLUICE_HAVE_CUDA OFF)
    endif()
  endforeach()
endif()
