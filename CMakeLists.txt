cmake_minimum_required(VERSION 3.24...4.1)
project(meshattn LANGUAGES CXX)

set(MESHATTN_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for wherever nvcc is found")

if(NOT MESHATTN_CUDA STREQUAL "OFF")
  # check_language looks only on PATH, and would silently miss a toolkit in its usual place.
  if(NOT DEFINED ENV{CUDACXX})
    find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
    if(NVCC)
      set(ENV{CUDACXX} "${NVCC}")
    endif()
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # "90" adds PTX, which newer GPUs compile on first use
    endif()
    enable_language(CUDA)
    set(WITH_CUDA ON)
  elseif(MESHATTN_CUDA STREQUAL "ON")
    message(FATAL_ERROR "MESHATTN_CUDA=ON, but no working nvcc was found. Set CUDA_HOME or CUDACXX.")
  endif()
endif()

include(cmake/Kernels.cmake)
meshattn_add_module(_C)

meshattn_add_cpu_target(_C baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2_FLAGS -mavx2 -mfma -mbmi -mbmi2 -mpopcnt)
  meshattn_add_cpu_target(_C avx2 32 ${AVX2_FLAGS})
  meshattn_add_cpu_target(_C avx512 64 ${AVX2_FLAGS} -mavx512f -mavx512dq -mavx512vl -mavx512bw)
endif()

if(WITH_CUDA)
  target_sources(_C PRIVATE ${MESHATTN_CUDA_SOURCES})
  target_compile_definitions(_C PRIVATE MESHATTN_HAS_CUDA)
  set_target_properties(_C PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  option(MESHATTN_STRICT "Fail if a CUDA kernel spills registers or draws a warning" OFF)
  if(MESHATTN_STRICT)
    target_compile_options(_C PRIVATE
                           "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xptxas=--warn-on-spills,--warning-as-error>")
  endif()
endif()

install(TARGETS _C DESTINATION meshattn)
