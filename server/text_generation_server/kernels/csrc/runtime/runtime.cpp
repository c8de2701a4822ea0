#include "runtime.h"

#include <stdexcept>

namespace tgs {

std::vector<const Isa*> available_isas() {
  std::vector<const Isa*> isas;
#if defined(EMULATE_AVX512)
  isas = {&AVX512_BF16, &AVX512};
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

static double seconds_on_all_threads(Pool& pool, std::function<void(int)> run) {
  const auto start = Clock::now();
  pool.run({{pool.threads(), run}});
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double Runtime::read_speed(const char* memory, size_t bytes) {
  const size_t share = bytes / pool.threads();
  return bytes / seconds_on_all_threads(pool, [&](int i) { isa.read_all(memory + i * share, share); });
}

double Runtime::multiply_speed() {
  std::atomic<double> each;
  const double seconds = seconds_on_all_threads(pool, [&](int) { each = isa.multiply_idly(300000); });
  return each * pool.threads() / seconds;
}

float* scratch(size_t floats) {
  thread_local std::vector<CacheLine> lines;
  if (lines.size() * 16 < floats) lines.resize(floats / 16 + 1);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace tgs
