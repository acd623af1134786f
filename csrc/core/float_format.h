// The storage formats of arrays that a kernel processes in float32.
#pragma once

namespace meshattn {

// meshattn.ops.native.get_float_format returns these values.
enum class FloatFormat { full_precision, float16, bfloat16 };

}  // namespace meshattn
