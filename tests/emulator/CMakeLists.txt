# The product's binding and .cu files, compiled as C++ against the emulator. It also holds the CPU kernels at
# AVX-512's width in portable code, so that any machine tests 16 lanes and the sanitizers see them too.
cmake_minimum_required(VERSION 3.24...4.1)
project(meshattn_emulator LANGUAGES CXX)

option(SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
add_compile_options(-O1)
if(SANITIZE)
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

include(../../cmake/Kernels.cmake)
meshattn_add_module(_emulated)
meshattn_add_cpu_target(_emulated avx512 64)

set(DEVICE_SOURCES ${MESHATTN_CUDA_SOURCES} planted_faults.cu)
set_source_files_properties(${DEVICE_SOURCES} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${MESHATTN_KERNEL_FLAGS}")
target_sources(_emulated PRIVATE ${DEVICE_SOURCES} scheduler.cpp tf32_product.cpp)
# Most of the emulated time is spent in this file, which holds no product code.
set_source_files_properties(tf32_product.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
target_include_directories(_emulated BEFORE PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(_emulated PRIVATE MESHATTN_HAS_CUDA MESHATTN_EMULATOR)
