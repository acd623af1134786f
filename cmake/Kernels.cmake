# The parts of the build that the product and the tests' emulator share.
get_filename_component(MESHATTN_SOURCES "${CMAKE_CURRENT_LIST_DIR}/../csrc" ABSOLUTE)
file(GLOB MESHATTN_CPU_SOURCES CONFIGURE_DEPENDS "${MESHATTN_SOURCES}/*/*_cpu.cpp")
file(GLOB MESHATTN_CUDA_SOURCES CONFIGURE_DEPENDS "${MESHATTN_SOURCES}/*/*.cu")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

# Contraction is off so that the only fused multiply-adds are the ones written out.
set(MESHATTN_KERNEL_FLAGS -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wno-psabi -Wno-unknown-pragmas)

# meshattn.ops.native computes the same hash in a checkout, to catch a stale build.
function(meshattn_hash_contracts result)
  file(GLOB headers "${MESHATTN_SOURCES}/*/*.h")
  set(digests "")
  foreach(header IN LISTS headers)
    get_filename_component(stem "${header}" NAME_WE)
    if(header STREQUAL "${MESHATTN_SOURCES}/${stem}/${stem}.h")
      file(SHA256 "${header}" digest)
      list(APPEND digests ${digest})
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}")
    endif()
  endforeach()
  list(SORT digests)
  string(SHA256 hash "${digests}")
  set(${result} ${hash} PARENT_SCOPE)
endfunction()

function(meshattn_add_module module)
  pybind11_add_module(${module} NO_EXTRAS "${MESHATTN_SOURCES}/python/module.cpp")
  target_include_directories(${module} PRIVATE "${MESHATTN_SOURCES}")
  meshattn_hash_contracts(hash)
  string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
  set(facts
      MESHATTN_MODULE=${module}
      MESHATTN_CONTRACTS_HASH="${hash}"
      MESHATTN_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
      MESHATTN_CUDA_COMPILER="${CMAKE_CUDA_COMPILER_VERSION}"
      MESHATTN_CUDA_ARCHITECTURES="${architectures}"
      MESHATTN_HAS_OPENMP=$<BOOL:${OpenMP_CXX_FOUND}>)
  set_source_files_properties("${MESHATTN_SOURCES}/python/module.cpp" PROPERTIES COMPILE_DEFINITIONS "${facts}")
endfunction()

# Compiles every CPU kernel for one instruction set. Further arguments are its compiler flags.
function(meshattn_add_cpu_target module target vector_bytes)
  add_library(${target} OBJECT ${MESHATTN_CPU_SOURCES})
  target_include_directories(${target} PRIVATE "${MESHATTN_SOURCES}")
  target_compile_definitions(${target} PRIVATE MESHATTN_TARGET=${target} MESHATTN_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${target} PRIVATE ${MESHATTN_KERNEL_FLAGS} ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  string(TOUPPER ${target} upper)
  target_compile_definitions(${module} PRIVATE MESHATTN_HAS_${upper})
  target_link_libraries(${module} PRIVATE ${target})
endfunction()
