# Sets CMAKE_CUDA_ARCHITECTURES from the first of: itself, CUDAARCHS, torch's TORCH_CUDA_ARCH_LIST, a default.
if(DEFINED CMAKE_CUDA_ARCHITECTURES)
  return()
endif()

if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
  unset(ENV{CUDAARCHS})  # or CMake caches it, and this build folder ignores every later setting
elseif(NOT "$ENV{TORCH_CUDA_ARCH_LIST}" STREQUAL "")
  string(REGEX MATCHALL "[^; ]+" entries "$ENV{TORCH_CUDA_ARCH_LIST}")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST must hold numbers such as 8.6 or 9.0+PTX, got ${entry}")
    elseif(CMAKE_MATCH_3)
      list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    else()
      list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
    endif()
  endforeach()
else()
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # "90" adds PTX, which newer GPUs compile on first use
endif()
