// Turns a kernel's contract into a Python function, with no code particular to any kernel.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>
#include <utility>

#include "core/kernel.h"

namespace meshattn::python {

namespace py = pybind11;

inline void* address_of(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  // Python caches a method's lookup only under an interned name.
  static PyObject* const name = PyUnicode_InternFromString("data_ptr");
  const auto address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), name));
  if (!address) throw py::error_already_set();
  return reinterpret_cast<void*>(address.cast<uintptr_t>());
}

// One Python value, which becomes whatever type its field has: a tensor or None gives a pointer.
struct Field {
  py::handle value;

  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return static_cast<T>(address_of(value));
    } else if constexpr (std::is_enum_v<T>) {
      return T(value.cast<int>());
    } else {
      return value.cast<T>();
    }
  }
};

// The largest number of values that can initialise the contract. Nested structs count field by field.
template <class Contract, class Probe = void, class... Fields>
constexpr size_t kFieldCount = sizeof...(Fields);

template <class Contract, class... Fields>
constexpr size_t kFieldCount<Contract, std::void_t<decltype(Contract{Fields{}..., Field{}})>, Fields...> =
    kFieldCount<Contract, void, Fields..., Field>;

template <class Contract, size_t... positions>
Contract read_contract(const py::tuple& fields, std::index_sequence<positions...>) {
  if (fields.size() != sizeof...(positions)) {
    throw py::type_error(std::string(Contract::name) + " was given the wrong number of fields");
  }
  return Contract{Field{fields[positions]}...};
}

// Keeps a call's scratch tensors alive. On a GPU torch reuses their memory only in stream order.
struct ScratchOwner {
  py::handle new_empty;
  py::list tensors;

  static void* allocate(void* self, size_t bytes) {
    const py::gil_scoped_acquire gil;
    auto& owner = *static_cast<ScratchOwner*>(self);
    const py::object tensor = owner.new_empty(bytes);
    owner.tensors.append(tensor);
    return address_of(tensor);
  }
};

template <class Contract>
void dispatch(Target target, const Contract& args, const Context& context) {
#ifdef MESHATTN_HAS_BASELINE
  if (target == Target::baseline) return run_on<Target::baseline>(args, context);
#endif
#ifdef MESHATTN_HAS_AVX2
  if (target == Target::avx2) return run_on<Target::avx2>(args, context);
#endif
#ifdef MESHATTN_HAS_AVX512
  if (target == Target::avx512) return run_on<Target::avx512>(args, context);
#endif
#ifdef MESHATTN_HAS_CUDA
  if (target == Target::cuda) return run_on<Target::cuda>(args, context);
#endif
  throw py::value_error("this build has no kernels for that target");
}

template <class Contract>
void call(int target, const std::string& variant, int threads, int device, uintptr_t stream,
          py::handle new_empty, const py::tuple& fields) {
  const auto args = read_contract<Contract>(fields, std::make_index_sequence<kFieldCount<Contract>>{});
  ScratchOwner owner{new_empty, py::list()};
  const Context context{variant.c_str(), threads, device, stream, &ScratchOwner::allocate, &owner};
  const py::gil_scoped_release unlocked;
  dispatch(Target(target), args, context);
}

template <class Contract>
void bind(py::module_& module, size_t element_bytes) {
  module.attr("kernels")[py::make_tuple(Contract::name, element_bytes)] = py::cpp_function(&call<Contract>);
  module.attr("variants")[Contract::name] = py::make_tuple(Contract::cpu_variants, Contract::cuda_variants);
}

template <template <class> class Contract>
void bind_floats(py::module_& module) {
  bind<Contract<float>>(module, sizeof(float));
  bind<Contract<double>>(module, sizeof(double));
}

}  // namespace meshattn::python
