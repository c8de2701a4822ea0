#include "runtime.h"

#include <stdexcept>

namespace tgs {

std::vector<const Isa*> available_isas() {
  std::vector<const Isa*> isas;
#if defined(EMULATE_AVX512)
  isas.push_back(&AVX512_BF16);
#elif defined(__x86_64__)
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) isas.push_back(&AVX512_BF16);
  if (avx512) isas.push_back(&AVX512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas.push_back(&AVX2);
#endif
  isas.push_back(&PORTABLE);
  return isas;
}

static const Isa& find_isa(const std::string& name) {
  for (const Isa* isa : available_isas())
    if (name == isa->name) return *isa;
  throw std::invalid_argument("this processor can't run the " + name + " kernels");
}

Runtime::Runtime(const std::string& isa_name, int threads) : isa(find_isa(isa_name)), pool(std::max(threads, 1)) {}

float* scratch(size_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * 16 < floats) lines.resize(floats / 16 + 1);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace tgs
